// Matrix times a few vectors, straight from the packed rows.
// A token's sum is formed the same way however many tokens share the pass.
#pragma once
#include "quantize.h"

// Rows are taken in pairs, from two distant places: a core reads two streams faster than one, and one
// row's arithmetic fills the other's waits.
enum { DECODE_TOKENS = 4, DECODE_PAIRS = 16 };

// Each row's sum is left in the lanes of a vector, since adding them up would stall the next row.
typedef floats row_totals[DECODE_TOKENS][2][DECODE_PAIRS];

typedef struct {
    ints sums, quadrupled;  // over the slices that share their input scales
    floats partial;         // over those that share their weight scales
    floats total;
} running_sum;

// With two pieces to a vector, the lanes of a STRIDED block's slices fall in the same groups.
INLINE bool merges_slices(format f) { return f.order == STRIDED && PIECES == 2; }

INLINE void add_plane(format f, const slice *weights, int index, int k, const uint8_t *input, running_sum *sum) {
    ints *sums = weights->quadrupled[k] ? &sum->quadrupled : &sum->sums;
    bool begun = merges_slices(f) && index > 0;
    EACH(earlier, k) begun |= weights->quadrupled[earlier] == weights->quadrupled[k];
    bytes inputs = load_bytes(input + k * VECTOR_BYTES);
    *sums = begun ? dot(f, *sums, weights->planes[k], inputs) : products(f, weights->planes[k], inputs);
}

INLINE void end_slice(format f, const slice *weights, int index, const uint8_t *input, running_sum *sum) {
    const bool merged = merges_slices(f), last = (index + 1) % slices_per_scale(f) == 0;
    if (merged && !last) return;
    ints sums = sum->sums;
    if (weights->quadrupled[0] || weights->quadrupled[3]) sums = add_narrow(sums, quarter_narrow(sum->quadrupled));
    if (f.kind == FLOAT) {
        sum->total += (floats)sums;
        return;
    }
    const int earlier = index % slices_per_scale(f);
    const uint8_t *scales = input + f.planes * VECTOR_BYTES, *starts = scales + VECTOR_BYTES - earlier * slice_bytes(f);
    floats whole = sums_to_floats(f, sums), scale = load_floats(scales);
    if (earlier && !merged) sum->partial = multiply_add(whole, scale, sum->partial);
    else sum->partial = f.offset ? multiply_add(whole, scale, load_floats(starts)) : whole * scale;
    if (!last) return;
    if (f.has_least) sum->total = multiply_add(by_piece(weights->least), load_floats(starts), sum->total);
    sum->total = multiply_add(sum->partial, by_piece(weights->scale), sum->total);
}

// Does rows start + i * row_bytes for i below `count`, into totals[token][0][i]. If `rows` is 2, it does
// those `apart` bytes further on too, into totals[token][1][i].
INLINE void decode_rows(nx_type type, int tokens, int rows, const uint8_t *start, ptrdiff_t apart, int count,
                        int width, const uint8_t *inputs, floats (*totals)[2][DECODE_PAIRS]) {
    const format f = format_of(type);
    const size_t token_bytes = decode_token_bytes(f, width), row_bytes = bytes_for(f, width);
    for (int i = 0; i < count; i++, start += row_bytes) {
        running_sum sums[2][DECODE_TOKENS] = {0};
        const uint8_t *input[2] = {inputs, inputs};
        // Given one pointer, the compiler would load each input into a register, which is slower than
        // having both multiplies read it.
        __asm__("" : "+r"(input[1]));
        EACH_SLICE(f, start, width, {
            slice weights[2];
            EACH(r, rows) {
                if (slice_index == 0)
                    EACH(line, divide_up(bytes_for(f, period_columns(f)) - 2, 64))
                        __builtin_prefetch(period + r * apart + PREFETCH_BYTES + 64 * line);
                weights[r] = UNPACK_SLICE(type, r * apart, tokens == 1);
            }
            EACH(k, f.planes) EACH(t, tokens) EACH(r, rows)
                add_plane(f, &weights[r], slice_index, k, input[r] + t * token_bytes, &sums[r][t]);
            EACH(t, tokens) EACH(r, rows)
                end_slice(f, &weights[r], slice_index, input[r] + t * token_bytes, &sums[r][t]);
            EACH(r, rows) input[r] += slice_bytes(f);
        });
        EACH(t, tokens) EACH(r, rows) totals[t][r][i] = sums[r][t].total;
    }
}

INLINE void decode_pairs(nx_type type, int tokens, const uint8_t *start, ptrdiff_t apart, int count, int width,
                         const uint8_t *inputs, row_totals totals) {
    if (tokens == 1) {
        decode_rows(type, 1, 2, start, apart, count, width, inputs, totals);
        return;
    }
    // Several tokens fill the registers, and each other's waits, with one row at a time.
    _Pragma("GCC unroll 1") for (int r = 0; r < 2; r++) EACH(n, DECODE_TOKENS - 1) if (tokens == n + 2)
        decode_rows(type, n + 2, 1, start + r * apart, 0, count, width, inputs, (void *)totals[0][r]);
}

typedef void (*decode_kernel)(int, const uint8_t *, ptrdiff_t, int, int, const uint8_t *, row_totals);

INLINE void write_rows(const nx_matrix *matrix, int row, int count, floats sums, float *out) {
    if (matrix->bias) sums += load_some((const float *)matrix->bias + row, count, 0);
    store_some(out + row, count, matrix->accumulate ? sums + load_some(out + row, count, 0) : sums);
}

// DECODE_PAIRS rows from `first`, and as many from `second`, as far as the matrix has them.
static void decode(decode_kernel kernel, const nx_linear *op, const nx_matrix *matrix, int first, int second,
                   const uint8_t *inputs, size_t token_bytes, int tokens) {
    // A short stretch moves back to be whole, and its extra rows are computed but not written.
    const int count = min(DECODE_PAIRS, matrix->rows), wanted[2] = {first, second};
    const int from[2] = {min(first, matrix->rows - count), min(second, matrix->rows - count)};
    const ptrdiff_t apart = (from[1] - from[0]) * (ptrdiff_t)op->row_bytes;
    const float scale = matrix->scale ? load_float(matrix->scale) : 1;
    for (int token = 0; token < tokens; token += DECODE_TOKENS) {
        row_totals totals;
        const int in_pass = min(DECODE_TOKENS, tokens - token);
        if (count < DECODE_PAIRS) memset(totals, 0, sizeof totals);
        kernel(in_pass, matrix->weights + from[0] * op->row_bytes, apart, count,
               op->source.width, inputs + token * token_bytes, totals);
        for (int t = 0; t < in_pass; t++) for (int r = 0; r < 2; r++) {
            float sums[DECODE_PAIRS], *out = matrix->out.data + (token + t) * matrix->out.stride;
            if (wanted[r] + DECODE_PAIRS <= matrix->rows) {
                EACH(v, DECODE_PAIRS / LANES)
                    write_rows(matrix, wanted[r] + v * LANES, LANES, sum_each(totals[t][r] + v * LANES) * scale, out);
                continue;
            }
            EACH(v, DECODE_PAIRS / LANES) store_floats(sums + v * LANES, sum_each(totals[t][r] + v * LANES) * scale);
            for (int row = wanted[r]; row < matrix->rows; row += LANES)
                write_rows(matrix, row, matrix->rows - row, load_some(sums + row - from[r], matrix->rows - row, 0),
                           out);
        }
    }
}
