// An op's input, norm(activation(gate) * value), and the op that only evaluates one.
#pragma once
#include "vector.h"

// One token's row of a source, ready to be read from any column.
typedef struct {
    const float *value, *gate, *norm_weight;
    nx_activation activation;
    int width;
    float norm_factor;
} source_row;

INLINE floats gated(const source_row *row, int column) {
    floats value = load_some(row->value + column, row->width - column, 0);
    if (!row->gate) return value;
    floats gate = load_some(row->gate + column, row->width - column, 0);
    if (row->activation == NX_SILU) return gate / (1.0f + exponential(-gate)) * value;
    return choose(gate < 0.0f, splat(0), gate * gate) * value;
}

INLINE source_row open_row(const nx_source *source, size_t token) {
    source_row row = {source->value.data + token * source->value.stride,
                      source->gate.data ? source->gate.data + token * source->gate.stride : NULL,
                      source->norm.weight, source->activation, source->width, 1};
    if (row.norm_weight) {
        floats squares[4] = {0};
        for (int column = 0; column < row.width; column += 4 * LANES) EACH(i, 4) {
            floats x = gated(&row, column + i * LANES);
            squares[i] = multiply_add(x, x, squares[i]);
        }
        float total = sum_of_lanes(squares[0] + squares[1] + (squares[2] + squares[3]));
        row.norm_factor = (float)(1 / sqrt((double)total / row.width + source->norm.eps));
    }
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

typedef struct { const nx_step *step; const nx_select *op; } select_job;

static void select_row(const void *job, int output) {
    const select_job *j = job;
    int row = j->op->per_output ? output : j->step->output_rows[output];
    evaluate(&j->op->source, row, j->op->out.data + output * j->op->out.stride);
}

static void run_select(nx_pool *pool, const nx_step *step, const nx_select *op) {
    for_each_item(pool, select_row, &(select_job){step, op}, step->outputs);
}
