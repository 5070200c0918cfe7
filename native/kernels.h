// The kernels, compiled once for each instruction set from the shared loops in kernels/.
#pragma once
#include <math.h>
#include <string.h>

#include "nexamux.h"

// Only the functions between these may use the named instructions, so one build runs on any x86-64.
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

struct nx_kernels {
    void (*run)(nx_pool *, const nx_step *, const nx_op *);
    size_t (*input_bytes)(nx_type, int width, int tokens, int generated);
    size_t (*experts_bytes)(const nx_expert_shape *, int tokens, int generated);
    void (*dequantize)(nx_type, const uint8_t *row, int width, float *out);
    void (*read_through)(nx_pool *, const uint8_t *data, size_t size);
    nx_weighing (*weigh)(const float *logits, int count, float sharpness, float *weights);
    double (*weight_above)(const float *weights, int count, float floor);
    int (*pick)(const float *weights, int count, float floor, double distance);
    void (*top)(const float *values, int count, int wanted, int32_t *indices);
};

extern const nx_kernels portable_kernels, avx2_kernels, avx512_kernels;

// Looking a block's scale up costs the vector units nothing, and a model uses few of the entries.
extern float float_of_half[1 << 16] __attribute__((visibility("hidden")));
