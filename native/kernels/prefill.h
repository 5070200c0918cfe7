// Matrix times many vectors. Bound by arithmetic, so a panel of weights is unpacked once, transposed
// to give each lane a row, and multiplied by every tile of tokens while it sits in the first-level cache.
// A token's sum is formed the same way wherever it falls in a tile.
#pragma once
#include "quantize.h"

enum { PANEL_ROWS = PANEL_VECTORS * LANES };

// For each group: a line for each four columns, then the scales, then the leasts if the type has them.
typedef ints panel_line[PANEL_VECTORS];

INLINE int lines_per_group(format f) { return 4 * f.planes + (f.kind != FLOAT) + f.has_least; }

enum { MOST_PANEL_LINES = BAND_COLUMNS / 16 * 5 > SPAN ? BAND_COLUMNS / 16 * 5 : SPAN };

// Fills one vector of each line. Rows past `rows` repeat the last.
INLINE void unpack_panel(nx_type type, const uint8_t *weights, size_t row_bytes, int rows, int columns,
                         panel_line *panel, int vector) {
    const format f = format_of(type);
    EACH_SLICE(f, weights, columns, {
        panel_line *lines = panel + groups_in(f, column) * lines_per_group(f);
        ints planes[MOST_PLANES][LANES];
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
            slice unpacked = UNPACK_SLICE(type, min(lane, rows - 1) * row_bytes, false);
            EACH(k, f.planes) planes[k][lane] = (ints)unpacked.planes[k];
            if (f.kind != FLOAT) EACH(j, PIECES) {
                panel_line *scales = lines + j * lines_per_group(f) + 4 * f.planes;
                memcpy((float *)&scales[0][vector] + lane, &unpacked.scale[j], 4);
                if (f.has_least) memcpy((float *)&scales[1][vector] + lane, &unpacked.least[j], 4);
            }
        }
        _Pragma("GCC unroll 1") for (int k = 0; k < f.planes; k++) {
            ints square[LANES];
            EACH(i, LANES) square[i] = planes[k][i];
            transpose(square);
            EACH(i, LANES) {
                // STRIDED planes go to their columns' own place, since neighbours share a scale best.
                int group = groups_in(f, column) + i / 4;
                int run = f.order == STRIDED ? run_of(f, group, k) : group * f.planes + k;
                panel[run / f.planes * lines_per_group(f) + run % f.planes * 4 + i % 4][vector] = square[i];
            }
        }
    });
}

typedef floats tile_totals[TILE_TOKENS][PANEL_VECTORS];

INLINE void multiply_tile_for(format f, int tokens, const panel_line *panel, const uint8_t *records, int groups,
                              tile_totals totals) {
    const size_t record = record_bytes(f), scale_at = 16 * f.planes, start_at = scale_at + 4;
    EACH(t, tokens) EACH(v, PANEL_VECTORS) totals[t][v] = splat(0);
    for (int group = 0; group < groups; group++) {
        ints sums[TILE_TOKENS][PANEL_VECTORS];
        EACH(t, tokens) EACH(v, PANEL_VECTORS)
            sums[t][v] = splat_int(f.offset ? load_int(records + t * record + start_at) : 0);
        EACH(line, 4 * f.planes) EACH(t, tokens) {
            bytes inputs = (bytes)splat_int(load_int(records + t * record + 4 * line));
            EACH(v, PANEL_VECTORS) sums[t][v] = dot(f, sums[t][v], (bytes)panel[line][v], inputs);
        }
        const panel_line *scales = panel + 4 * f.planes;
        EACH(t, tokens) EACH(v, PANEL_VECTORS) {
            floats total = totals[t][v];
            if (f.kind == FLOAT) {
                totals[t][v] = total + (floats)sums[t][v];
                continue;
            }
            if (f.has_least)
                total = multiply_add((floats)scales[1][v], splat(load_float(records + t * record + start_at)), total);
            floats scale = (floats)scales[0][v] * load_float(records + t * record + scale_at);
            totals[t][v] = multiply_add(sums_to_floats(f, sums[t][v]), scale, total);
        }
        panel += lines_per_group(f);
        records += tile_tokens(f) * record;
        __asm__ volatile("" ::: "memory");  // the totals stay in memory: the registers are for the sums
    }
}

INLINE void multiply_tile(format f, int tokens, const panel_line *panel, const uint8_t *records, int groups,
                          tile_totals totals) {
    EACH(n, tile_tokens(f)) if (tokens == n + 1) multiply_tile_for(f, n + 1, panel, records, groups, totals);
}

typedef struct {
    void (*unpack)(const uint8_t *, size_t, int, int, panel_line *, int);
    void (*multiply)(int, const panel_line *, const uint8_t *, int, tile_totals);
} prefill_kernels;

// One panel's rows, for all the tokens. `out` is the first token's first row of the matrix.
static void prefill_rows(prefill_kernels kernels, const nx_linear *op, const nx_matrix *matrix, int first_row,
                         const uint8_t *inputs, int tokens, float *out) {
    const format f = format_of(op->type);
    const int width = op->source.width, rows = min(PANEL_ROWS, matrix->rows - first_row);
    const size_t stride = matrix->out.stride;
    const uint8_t *weights = matrix->weights + first_row * op->row_bytes, *upcoming = weights + rows * op->row_bytes;
    const float scale = matrix->scale ? load_float(matrix->scale) : 1;
    panel_line panel[MOST_PANEL_LINES];
    out += first_row;
    for (int column = 0; column < width; column += band_columns(f)) {
        int columns = min(band_columns(f), width - column), groups = groups_in(f, columns);
        floats bias[PANEL_VECTORS] = {0};
        for (int v = 0; v < PANEL_VECTORS; v++) {
            int row = min(v * LANES, rows - 1);
            kernels.unpack(weights + row * op->row_bytes + bytes_for(f, column), op->row_bytes, rows - row, columns,
                           panel, v);
            if (matrix->bias && !column)
                bias[v] = load_some((const float *)matrix->bias + first_row + row, rows - row, 0);
        }
        const bool adds = column || matrix->accumulate;
        const int tiles = divide_up(tokens, tile_tokens(f));
        const int lines_to_fetch = divide_up(rows * bytes_for(f, columns), 64 * tiles);
        const uint8_t *records = inputs + tile_offset(f, width, tokens, column, 0);
        for (int token = 0; token < tokens; token += tile_tokens(f)) {
            int count = min(tile_tokens(f), tokens - token);
            for (int line = 0; line < lines_to_fetch; line++, upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
            for (int t = 0; t < count; t++)
                for (int row = 0; row < PANEL_ROWS; row += 16) __builtin_prefetch(out + (token + t) * stride + row, 1);
            tile_totals totals;
            kernels.multiply(count, panel, records, groups, totals);
            records += groups * tile_tokens(f) * record_bytes(f);
            for (int t = 0; t < count; t++) EACH(v, PANEL_VECTORS) {
                float *result = out + (token + t) * stride + v * LANES;
                floats total = multiply_add(totals[t][v], splat(scale), bias[v]);
                store_some(result, rows - v * LANES, adds ? total + load_some(result, rows - v * LANES, 0) : total);
            }
        }
    }
}
