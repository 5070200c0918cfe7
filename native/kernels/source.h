// An op's input, norm(activation(gate) * value).
#pragma once
#include "vector.h"

INLINE float *row_of(nx_buffer buffer, size_t token) { return buffer.data + token * buffer.stride; }
INLINE int rows_in(const nx_step *step, bool per_output) { return per_output ? step->outputs : step->tokens; }

// One token's row of a source, ready to be read from any column.
typedef struct {
    const float *value, *gate, *norm_weight;
    nx_activation activation;
    int width;
    float norm_factor;
} source_row;

// Abramowitz and Stegun's formula 7.1.26 for erf, which is good to 1.5e-7.
INLINE floats normal_cdf(floats x) {
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    floats t = 1.0f / multiply_add((floats)((ints)x & INT32_MAX), splat(0.231641888f), splat(1));
    floats series = splat(1.061405429f);
    EACH(term, 4) series = multiply_add(series, t, splat(terms[term]));
    floats tail = 0.5f * series * t * exponential(-0.5f * x * x);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE floats times_sigmoid(floats factor, floats x) { return factor / (1.0f + exponential(-x)); }

INLINE floats gated(const source_row *row, int column) {
    floats value = load_some(row->value + column, row->width - column, 0);
    if (!row->gate) return value;
    floats gate = load_some(row->gate + column, row->width - column, 0);
    if (row->activation == NX_SILU) return times_sigmoid(gate, gate) * value;
    if (row->activation == NX_IDENTITY) return gate * value;
    if (row->activation == NX_GELU_TANH)
        return times_sigmoid(gate, gate * multiply_add(gate * gate, splat(0.0713548163f), splat(1.59576912f))) * value;
    if (row->activation == NX_NORMAL_CDF) return normal_cdf(gate) * value;
    return choose(gate < 0.0f, splat(0), gate * gate) * value;
}

static float sum_of_squares(const source_row *row) {
    floats squares[4] = {0};
    for (int column = 0; column < row->width; column += 4 * LANES) EACH(i, 4) {
        floats x = gated(row, column + i * LANES);
        squares[i] = multiply_add(x, x, squares[i]);
    }
    return sum_of_lanes(squares[0] + squares[1] + (squares[2] + squares[3]));
}

// 1 / sqrt(sum(x²) / divisor + eps)
INLINE float inverse_length(const source_row *row, int divisor, float eps) {
    return (float)(1 / sqrt((double)sum_of_squares(row) / divisor + eps));
}

INLINE void normalize(const float *values, int count, int divisor, float eps, float *out) {
    const float factor = inverse_length(&(source_row){.value = values, .width = count}, divisor, eps);
    for (int i = 0; i < count; i += LANES) store_floats(out + i, load_floats(values + i) * factor);
}

INLINE source_row open_row(const nx_source *source, size_t token) {
    source_row row = {row_of(source->value, token), source->gate.data ? row_of(source->gate, token) : NULL,
                      source->norm.weight, source->activation, source->width, 1};
    if (row.norm_weight) row.norm_factor = inverse_length(&row, row.width, source->norm.eps);
    return row;
}

// Zero past the row's end.
INLINE floats read_row(const source_row *row, int column) {
    floats x = gated(row, column);
    if (!row->norm_weight) return x;
    return x * row->norm_factor * load_some(row->norm_weight + column, row->width - column, 0);
}

static void evaluate(const nx_source *source, size_t token, float *out) {
    source_row row = open_row(source, token);
    for (int column = 0; column < row.width; column += LANES)
        store_some(out + column, row.width - column, read_row(&row, column));
}
