// The Linear op: quantize the source, then share the matrices' rows out among the threads.
#pragma once
#include "decode.h"
#include "prefill.h"

INLINE void dequantize_row(format f, unpacker unpack, const uint8_t *row, int width, float *out) {
    EACH_SLICE(f, row, width, {
        slice weights = UNPACK_SLICE(unpack, 0, false);
        if (f.kind == FLOAT) {
            memcpy(out + column, weights.planes, min(slice_columns(f), width - column) * sizeof(float));
        } else {
            int first = column / group_columns(f), groups = min(PIECES, width / group_columns(f) - first);
            floats scales = run_scales(f, &weights), leasts = f.has_least ? run_leasts(f, &weights) : splat(0);
            for (int j = 0; j < groups; j++) for (int k = 0; k < f.planes; k++) for (int i = 0; i < RUN; i++) {
                uint8_t code = ((const uint8_t *)&weights.planes[k])[RUN * j + i];
                out[column_of(f, first + j, k, i)] = (int8_t)(code - f.offset) * scales[4 * j + k] - leasts[4 * j + k];
            }
        }
    });
}

typedef struct {
    void (*dequantize)(const uint8_t *, int, float *);
    void (*quantize)(const source_row *, uint8_t *, int, int);
    decode_kernel decode;
    prefill_kernels prefill;
} type_kernels;

// The shared loops, compiled for each type.
#define DEFINE_KERNELS(T, ...)                                                                          \
    INLINE slice unpack_##T(const uint8_t *period, int index, int columns, bool may_quadruple) {        \
        return unpack_as(NX_##T, period, index, columns, may_quadruple);                                \
    }                                                                                                   \
    static void dequantize_##T(const uint8_t *row, int width, float *out) {                             \
        dequantize_row(for_decode(format_of(NX_##T)), unpack_##T, row, width, out);                     \
    }                                                                                                   \
    static void quantize_##T(const source_row *row, uint8_t *to, int prompt_tokens, int prompt_token) { \
        const format f = format_of(NX_##T);                                                             \
        if (prompt_tokens) quantize_for_prefill(for_prefill(f), row, to, prompt_tokens, prompt_token);  \
        else quantize_for_decode(for_decode(f), row, to);                                               \
    }                                                                                                   \
    static void decode_##T(int tokens, const decode_job *job, row_totals totals) {                      \
        decode_pairs(for_decode(format_of(NX_##T)), unpack_##T, tokens, *job, totals);                  \
    }                                                                                                   \
    static void unpack_panel_##T(const uint8_t *weights, size_t row_bytes, int rows, int columns,       \
                                 panel_line *panel, int vector) {                                       \
        unpack_panel(NX_##T, unpack_##T, weights, row_bytes, rows, columns, panel, vector);             \
    }                                                                                                   \
    static void multiply_##T(int tokens, const panel_line *panel, const uint8_t *records, int groups,   \
                             tile_totals totals) {                                                      \
        multiply_tile(for_prefill(format_of(NX_##T)), tokens, panel, records, groups, totals);          \
    }
EACH_TYPE(DEFINE_KERNELS)

#define LIST_KERNELS(T, ...) [NX_##T] = {dequantize_##T, quantize_##T, decode_##T, {unpack_panel_##T, multiply_##T}},
static const type_kernels kernels_by_type[NX_TYPE_COUNT] = {EACH_TYPE(LIST_KERNELS)};

static void dequantize(nx_type type, const uint8_t *row, int width, float *out) {
    kernels_by_type[type].dequantize(row, width, out);
}

typedef struct {
    const nx_linear *op;
    const int32_t *source_rows;  // of each token; null if they are in order
    const type_kernels *kernels;
    int decode_tokens, prompt_tokens, tile_tokens, quantize_items, multiply_items, item_rows, items[NX_MOST_MATRICES];
    size_t token_bytes;
    uint8_t *decode_inputs, *prompt_inputs;
} linear_job;

INLINE source_row open_token(const linear_job *j, int token) {
    return open_row(&j->op->source, j->source_rows ? j->source_rows[token] : token);
}

// An item is a decode token, or a tile of prompt tokens, whose records share cache lines.
static void quantize_item(const void *job, int item) {
    const linear_job *j = job;
    if (item < j->decode_tokens) {
        source_row row = open_token(j, item);
        j->kernels->quantize(&row, j->decode_inputs + item * j->token_bytes, 0, 0);
        return;
    }
    int first = (item - j->decode_tokens) * j->tile_tokens;
    for (int token = first; token < min(first + j->tile_tokens, j->prompt_tokens); token++) {
        source_row row = open_token(j, j->decode_tokens + token);
        j->kernels->quantize(&row, j->prompt_inputs, j->prompt_tokens, token);
    }
}

static void multiply_item(const void *job, int item) {
    const linear_job *j = job;
    int index = 0;
    while (item >= j->items[index]) item -= j->items[index++];
    const nx_matrix *matrix = &j->op->matrices[index];
    if (!j->prompt_tokens) {
        decode(j->kernels->decode, j->op, matrix, item * DECODE_PAIRS, (j->items[index] + item) * DECODE_PAIRS,
               j->decode_inputs, j->token_bytes, j->decode_tokens);
        return;
    }
    // Beside prefill, decode takes the same rows, so that they are read from memory once.
    const int first = item * j->item_rows, stop = min(first + j->item_rows, matrix->rows);
    for (int row = first; j->decode_tokens && row < stop; row += 2 * DECODE_PAIRS)
        decode(j->kernels->decode, j->op, matrix, row, row + DECODE_PAIRS, j->decode_inputs, j->token_bytes,
               j->decode_tokens);
    for (int row = first; row < stop; row += PANEL_ROWS)
        prefill_rows(j->kernels->prefill, j->op, matrix, row, j->prompt_inputs, j->prompt_tokens,
                     matrix->out.data + j->decode_tokens * matrix->out.stride);
}

// The quantized tokens go to `inputs`, which must hold input_bytes.
static linear_job plan_linear(const nx_linear *op, int decode_tokens, int prompt_tokens, uint8_t *inputs) {
    const format f = format_of(op->type);
    linear_job job = {
        .op = op,
        .kernels = &kernels_by_type[op->type],
        .decode_tokens = decode_tokens,
        .prompt_tokens = prompt_tokens,
        .tile_tokens = tile_tokens(f),
        .quantize_items = decode_tokens + divide_up(prompt_tokens, tile_tokens(f)),
        .item_rows = max(prompt_tokens ? PANEL_ROWS : 0, decode_tokens ? 2 * DECODE_PAIRS : 0),
        .token_bytes = decode_token_bytes(f, op->source.width),
        .decode_inputs = inputs,
    };
    job.prompt_inputs = inputs + decode_tokens * job.token_bytes;
    for (int i = 0; job.item_rows && i < op->matrix_count; i++)
        job.multiply_items += job.items[i] = divide_up(op->matrices[i].rows, job.item_rows);
    return job;
}

// The first rows are for the decode kernels.
INLINE int decode_rows_in(const nx_step *step, bool per_output) { return per_output ? step->outputs : step->generated; }

static void run_linear(nx_pool *pool, const nx_step *step, const nx_linear *op) {
    const int decoded = decode_rows_in(step, op->per_output);
    const linear_job job = plan_linear(op, decoded, rows_in(step, op->per_output) - decoded, step->workspace);
    for_each_item(pool, quantize_item, &job, job.quantize_items);
    for_each_item(pool, multiply_item, &job, job.multiply_items);
}
