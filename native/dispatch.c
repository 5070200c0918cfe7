// Chooses an instruction set, and replays a program's ops on its kernels.
#include "kernels.h"

float float_of_half[1 << 16];

__attribute__((constructor)) static void fill_float_of_half(void) {
    for (int bits = 0; bits < 1 << 15; bits++) {
        int exponent = bits >> 10, fraction = bits & 1023;
        float value = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? (float)(1024 + fraction) * (float)(1 << (exponent - 1)) * 0x1p-24f
                                     : (float)fraction * 0x1p-24f;
        float_of_half[bits] = value;
        float_of_half[bits | 1 << 15] = -value;
    }
}

#if defined(__x86_64__)
#include <cpuid.h>

nx_isa nx_best_isa(void) {
    unsigned unused, features = 0;  // clang's built-in doesn't know F16C
    __get_cpuid(1, &unused, &unused, &features, &unused);
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(features & bit_F16C)) return NX_PORTABLE;
    bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return wide ? NX_AVX512 : NX_AVX2;
}

const nx_kernels *nx_kernels_for(nx_isa isa) {
    return isa == NX_AVX512 ? &avx512_kernels : isa == NX_AVX2 ? &avx2_kernels : &portable_kernels;
}

#else

nx_isa nx_best_isa(void) { return NX_PORTABLE; }

const nx_kernels *nx_kernels_for(nx_isa isa) {
    (void)isa;
    return &portable_kernels;
}

#endif

void nx_run_ops(const nx_kernels *kernels, nx_pool *pool, const nx_step *step, const nx_op *ops, int count) {
    for (const nx_op *op = ops; op < ops + count; op++) kernels->run(pool, step, op);
}

size_t nx_experts_bytes(const nx_kernels *kernels, const nx_expert_shape *shape, int tokens, int generated) {
    return kernels->experts_bytes(shape, tokens, generated);
}

size_t nx_input_bytes(const nx_kernels *kernels, nx_type type, int width, int tokens, int generated) {
    return kernels->input_bytes(type, width, tokens, generated);
}

void nx_dequantize(const nx_kernels *kernels, nx_type type, const uint8_t *rows, size_t row_bytes, int count,
                   int width, float *out) {
    for (size_t row = 0; row < (size_t)count; row++)
        kernels->dequantize(type, rows + row * row_bytes, width, out + row * width);
}

void nx_read_through(const nx_kernels *kernels, nx_pool *pool, const uint8_t *data, size_t size) {
    kernels->read_through(pool, data, size);
}

nx_weighing nx_weigh(const nx_kernels *kernels, const float *logits, int count, float sharpness, float *weights) {
    return kernels->weigh(logits, count, sharpness, weights);
}

double nx_weight_above(const nx_kernels *kernels, const float *weights, int count, float floor) {
    return kernels->weight_above(weights, count, floor);
}

int nx_pick(const nx_kernels *kernels, const float *weights, int count, float floor, double distance) {
    return kernels->pick(weights, count, floor, distance);
}

void nx_top(const nx_kernels *kernels, const float *values, int count, int wanted, int32_t *indices) {
    kernels->top(values, count, wanted, indices);
}
