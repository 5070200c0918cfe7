// Matrix times a few vectors, straight from the packed rows. Bound by memory bandwidth.
// A token's sum is formed the same way however many tokens share the pass.
#pragma once
#include "quantize.h"

enum { DECODE_TOKENS = 4, PREFETCH_BYTES = 2048 };

INLINE floats add_slice(format f, const slice *weights, const uint8_t *input, floats total) {
    const uint8_t *scales = input + f.planes * VECTOR_BYTES, *starts = scales + VECTOR_BYTES;
    ints sums = f.offset ? load_ints(starts) : (ints){0};
    EACH(k, f.planes) sums = dot(f, sums, weights->planes[k], load_bytes(input + k * VECTOR_BYTES));
    if (f.kind == FLOAT) return total + (floats)sums;
    floats scale = by_piece(weights->scale) * load_floats(scales);
    if (!f.has_least) return multiply_add(sums_to_floats(f, sums), scale, total);
    return total + multiply_add(sums_to_floats(f, sums), scale, by_piece(weights->least) * load_floats(starts));
}

INLINE void decode_rows_for(nx_type type, int tokens, const nx_linear *op, const nx_matrix *matrix, int first_row,
                            int stop_row, const uint8_t *inputs, float *out) {
    const format f = format_of(type);
    const int width = op->source.width;
    const size_t token_bytes = decode_token_bytes(f, width);
    const float scale = matrix->scale ? load_float(matrix->scale) : 1;
    for (int row = first_row; row < stop_row; row++) {
        floats totals[DECODE_TOKENS] = {0};
        const uint8_t *input = inputs;
        EACH_SLICE(f, matrix->weights + row * op->row_bytes, width, {
            if (slice_index == 0)
                EACH(line, divide_up(bytes_for(f, period_columns(f)) - 2, 64))
                    __builtin_prefetch(period + PREFETCH_BYTES + 64 * line);
            slice weights = UNPACK_SLICE(type, 0);
            EACH(t, tokens) totals[t] = add_slice(f, &weights, input + t * token_bytes, totals[t]);
            input += slice_bytes(f);
        });
        float bias = matrix->bias ? load_float((const float *)matrix->bias + row) : 0;
        EACH(t, tokens) {
            float *result = out + t * matrix->out.stride + row;
            *result = sum_of_lanes(totals[t]) * scale + bias + (matrix->accumulate ? *result : 0);
        }
    }
}

INLINE void decode_rows(nx_type type, const nx_linear *op, const nx_matrix *matrix, int first_row, int stop_row,
                        const uint8_t *inputs, int tokens) {
    for (int token = 0, count; token < tokens; token += count) {
        const uint8_t *input = inputs + token * decode_token_bytes(format_of(type), op->source.width);
        float *out = matrix->out.data + token * matrix->out.stride;
        count = min(tokens - token, DECODE_TOKENS);
        EACH(n, DECODE_TOKENS)
            if (count == n + 1) decode_rows_for(type, n + 1, op, matrix, first_row, stop_row, input, out);
    }
}
