// Everything Python calls. cffi reads this file without its preprocessor lines.
// Python owns all memory and has checked every size; nothing here allocates or fails.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { NX_PORTABLE, NX_AVX2, NX_AVX512 } nx_isa;

typedef enum {
    NX_F32, NX_F16, NX_BF16, NX_Q4_0, NX_Q4_1, NX_Q5_0, NX_Q5_1, NX_Q8_0, NX_IQ4_NL, NX_IQ4_XS,
    NX_Q2_K, NX_Q3_K, NX_Q4_K, NX_Q5_K, NX_Q6_K,
    NX_TQ1_0, NX_PTQ1_0, NX_TQ2_0, NX_I2_S, NX_Q1_0, NX_Q2_0, NX_PQ2_0, NX_TYPE_COUNT
} nx_type;

typedef enum { NX_KV_F16, NX_KV_Q8_0 } nx_kv_type;

enum { NX_KV_BLOCK_TOKENS = 32, NX_KV_GROUP_VALUES = 32, NX_MOST_MATRICES = 3, NX_MOST_CONTEXT_PARTS = 8 };

// The ops, as nexamux/backends/ops.py defines them.

typedef struct { float *data; size_t stride; } nx_buffer;
typedef struct { const void *weight; float eps; } nx_norm;  // no weight, no norm
typedef enum { NX_SILU, NX_RELU_SQUARED, NX_NORMAL_CDF, NX_GELU_TANH, NX_IDENTITY } nx_activation;

typedef struct {
    nx_buffer value, gate;  // gate.data may be null
    nx_activation activation;
    nx_norm norm;
    int width;
} nx_source;

typedef struct {
    const uint8_t *weights;
    const void *scale, *bias;  // either may be null
    int rows;
    nx_buffer out;
    bool accumulate;
} nx_matrix;

typedef struct {
    nx_source source;
    bool per_output;
    nx_type type;
    size_t row_bytes;
    int matrix_count;
    nx_matrix matrices[NX_MOST_MATRICES];
} nx_linear;

typedef struct {
    nx_buffer q, k, v, out;  // k.data is null if they are stored already
    nx_norm q_norm, k_norm;
    int heads, kv_heads, head_size, window, first_pair, rope_pairs;
    bool rope_interleaved, causal, gated, norms_values, per_output;
    float v_eps, scale, growth;
    int growth_period;
    nx_kv_type kv_type;
    size_t kv_offset;  // bytes into each block
} nx_attention;

typedef struct {
    nx_source source;
    const void *weights;
    int taps;
    bool silu;
    nx_buffer out;
    size_t state_offset;
} nx_convolution;

typedef struct {
    nx_buffer qkv, alpha, beta, gate, out;
    const void *rates, *alpha_bias;
    nx_norm norm;
    int heads, key_heads, head_size;
    bool grouped;
    size_t state_offset;
} nx_delta_net;

typedef struct {
    int count, used, width, inner_width, out_width;
    nx_type up_type, down_type;
    bool decodes_prompts;
} nx_expert_shape;

typedef struct { const uint8_t *first; size_t stride; } nx_stack;

// Three ops in a row share one of these: NX_ROUTE, NX_EXPERTS and NX_MIX. The first leaves at the start of the
// workspace how many rows chose each expert, as int32.
typedef struct {
    nx_expert_shape shape;
    nx_source source;
    nx_buffer logits, out;
    nx_stack gate, up, down;
    const void *scales;  // may be null
    nx_activation activation;
    bool per_output, accumulate;
} nx_experts;

typedef struct {
    nx_source source;
    nx_buffer out, row_gate;  // row_gate.data may be null
    bool per_output, accumulate;
    float factor, cap;
} nx_evaluate;

typedef struct { nx_source source; nx_buffer out; bool per_output; const float *signs; int block; } nx_rotate;

typedef struct { nx_source source; bool per_output; nx_buffer out; } nx_select;

typedef struct { nx_source source; const void *bias; } nx_layer_norm;

typedef enum {
    NX_LINEAR, NX_ATTENTION, NX_CONVOLUTION, NX_DELTA_NET, NX_ROUTE, NX_EXPERTS, NX_MIX, NX_SELECT, NX_EVALUATE,
    NX_ROTATE, NX_LAYER_NORM
} nx_op_kind;

typedef struct {
    nx_op_kind kind;
    union {
        nx_linear linear;
        nx_attention attention;
        nx_convolution convolution;
        nx_delta_net delta_net;
        nx_experts experts;
        nx_select select;
        nx_evaluate evaluate;
        nx_rotate rotate;
        nx_layer_norm layer_norm;
    };
} nx_op;

typedef struct {
    int first_token, count, position;
    uint8_t *const *kv_blocks, *const *window_blocks;
} nx_run;

typedef struct {
    int first_token, count;
    const uint8_t *state;  // null for zeros
    uint8_t *next_state;
} nx_sequence;

typedef struct {
    int tokens, generated, outputs, run_count, sequence_count, rope_pairs;
    const nx_run *runs;  // first a run of one token for each generated token, then the prompts
    const nx_sequence *sequences;  // only if the program has state
    const int32_t *output_rows;
    const float *rope;    // (tokens, rope_pairs, [cos, sin])
    const bool *experts;  // which of them NX_EXPERTS runs; null for all
    // Holds nx_input_bytes for any matrix, nx_experts_bytes for any experts, and
    // (generated, heads, NX_MOST_CONTEXT_PARTS, head_size + 2) floats.
    void *workspace;
} nx_step;

// dispatch.c

typedef struct nx_kernels nx_kernels;
typedef struct nx_pool nx_pool;

nx_isa nx_best_isa(void);
const nx_kernels *nx_kernels_for(nx_isa isa);
size_t nx_input_bytes(const nx_kernels *kernels, nx_type type, int width, int tokens, int generated);
size_t nx_experts_bytes(const nx_kernels *kernels, const nx_expert_shape *shape, int tokens, int generated);
void nx_run_ops(const nx_kernels *kernels, nx_pool *pool, const nx_step *step, const nx_op *ops, int count);
void nx_dequantize(const nx_kernels *kernels, nx_type type, const uint8_t *rows, size_t row_bytes, int count,
                   int width, float *out);
// Reads every byte, as fast as this machine can be made to.
void nx_read_through(const nx_kernels *kernels, nx_pool *pool, const uint8_t *data, size_t size);

// Sampling. A token's weight is exp((logit - largest) * sharpness).

typedef struct { float largest; double total; } nx_weighing;  // the total is NaN if a logit is

nx_weighing nx_weigh(const nx_kernels *kernels, const float *logits, int count, float sharpness, float *weights);
double nx_weight_above(const nx_kernels *kernels, const float *weights, int count, float floor);
// Lays the weights above `floor` end to end, and returns the one that `distance` falls in.
int nx_pick(const nx_kernels *kernels, const float *weights, int count, float floor, double distance);
// The indices of the `wanted` largest values, largest first, and lowest first among equals.
void nx_top(const nx_kernels *kernels, const float *values, int count, int wanted, int32_t *indices);

// pool.c. Thread 0 is whichever one calls nx_run_ops.

size_t nx_pool_bytes(int threads);
nx_pool *nx_pool_init(void *zeroed, int threads);
void nx_pool_serve(nx_pool *pool, int thread);  // returns after nx_pool_stop
void nx_pool_stop(nx_pool *pool);

// linux.c

// If the file is truncated under it, the whole mapping turns to zeros and `faulted` is set.
typedef struct { uint8_t *data; size_t size; int faulted; } nx_mapping;

nx_mapping *nx_map_file(int fd, size_t size);  // null, with errno set, on failure
bool nx_map_part(nx_mapping *mapping, int fd, size_t start, size_t size);  // lays another file over that range
void nx_unmap_file(nx_mapping *mapping);
void nx_read_into_cache(int fd, size_t start, size_t stop);
void nx_populate(nx_pool *pool, nx_mapping *mapping, size_t start, size_t stop);
void nx_merge(nx_mapping *mapping, size_t start, size_t stop);
void nx_drop(nx_pool *pool, nx_mapping *mapping, size_t start, size_t stop);
