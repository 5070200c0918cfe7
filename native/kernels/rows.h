// The ops that take each token's row by itself.
#pragma once
#include "source.h"

typedef struct { const nx_step *step; const nx_select *op; } select_job;

static void select_row(const void *job, int output) {
    const select_job *j = job;
    int row = j->op->per_output ? output : j->step->output_rows[output];
    evaluate(&j->op->source, row, row_of(j->op->out, output));
}

static void run_select(nx_pool *pool, const nx_step *step, const nx_select *op) {
    for_each_item(pool, select_row, &(select_job){step, op}, step->outputs);
}

static void layer_norm_row(const void *job, int token) {
    const nx_layer_norm *op = job;
    const int width = op->source.width;
    float *row = row_of(op->source.value, token);
    floats sums = splat(0);
    for (int i = 0; i < width; i += LANES) sums += load_some(row + i, width - i, 0);
    const float mean = sum_of_lanes(sums) / width;
    for (int i = 0; i < width; i++) row[i] -= mean;
    evaluate(&op->source, token, row);
    for (int i = 0; i < width; i++) row[i] += load_float((const float *)op->bias + i);
}

static void run_layer_norm(nx_pool *pool, const nx_step *step, const nx_layer_norm *op) {
    for_each_item(pool, layer_norm_row, op, step->tokens);
}

enum { STRETCH_COLUMNS = 8192 };  // of a row with no norm, such as the logits, in one item

typedef struct { const nx_evaluate *op; int stretches; } evaluate_job;

static void evaluate_item(const void *job, int item) {
    const evaluate_job *j = job;
    const nx_evaluate op = *j->op;
    const int token = item / j->stretches, first = item % j->stretches * STRETCH_COLUMNS;
    const source_row row = open_row(&op.source, token);
    const floats gate = op.row_gate.data ? times_sigmoid(splat(1), splat(*row_of(op.row_gate, token))) : splat(1);
    float *out = row_of(op.out, token);
    for (int i = first; i < (row.norm_weight ? row.width : min(row.width, first + STRETCH_COLUMNS)); i += LANES) {
        floats x = read_row(&row, i) * gate;
        x = (op.accumulate ? x + load_some(out + i, row.width - i, 0) : x) * op.factor;
        if (op.cap) x = op.cap - 2 * op.cap / (1.0f + exponential(x * (2 / op.cap)));
        store_some(out + i, row.width - i, x);
    }
}

static void run_evaluate(nx_pool *pool, const nx_step *step, const nx_evaluate *op) {
    evaluate_job job = {op, op->source.norm.weight ? 1 : divide_up(op->source.width, STRETCH_COLUMNS)};
    for_each_item(pool, evaluate_item, &job, rows_in(step, op->per_output) * job.stretches);
}

// The stages of a Hadamard transform that pair the lanes of one vector.
INLINE floats transform_lanes(floats x) {
    EACH(stage, __builtin_ctz(LANES)) {
        floats partner = x;
        EACH(lane, LANES) partner[lane] = x[lane ^ 1 << stage];
        x = multiply_add(x, choose((lane_numbers() & 1 << stage) != 0, splat(-1), splat(1)), partner);
    }
    return x;
}

// The next `stages` stages, the first of which pairs columns `apart`.
INLINE void transform_vectors(float *block, int size, int apart, int stages) {
    for (float *group = block; group < block + size; group += apart << stages) for (int i = 0; i < apart; i += LANES) {
        floats x[4];
        EACH(n, 1 << stages) x[n] = load_floats(group + i + n * apart);
        EACH(stage, stages) EACH(n, 1 << stages) if (!(n & 1 << stage)) {
            floats a = x[n], b = x[n | 1 << stage];
            x[n] = a + b, x[n | 1 << stage] = a - b;
        }
        EACH(n, 1 << stages) store_floats(group + i + n * apart, x[n]);
    }
}

typedef struct { const nx_rotate *op; int items_per_row; } rotate_job;

static void rotate_item(const void *job, int item) {
    const rotate_job *j = job;
    const nx_rotate op = *j->op;
    const int token = item / j->items_per_row, columns = op.source.width / j->items_per_row;
    const int first = item % j->items_per_row * columns;
    const source_row row = open_row(&op.source, token);
    const float factor = (float)(1 / sqrt(op.block));
    float *out = row_of(op.out, token);
    for (int start = first; start < first + columns; start += op.block) {
        for (int i = start; i < start + op.block; i += LANES)
            store_floats(out + i, transform_lanes(read_row(&row, i) * (load_floats(op.signs + i) * factor)));
        int apart = LANES;
        for (; 4 * apart <= op.block; apart *= 4) transform_vectors(out + start, op.block, apart, 2);
        if (apart < op.block) transform_vectors(out + start, op.block, apart, 1);
    }
}

// A gated row is worth sharing out, a block at a time, unless each block would have to find its norm.
static void run_rotate(nx_pool *pool, const nx_step *step, const nx_rotate *op) {
    rotate_job job = {op, op->source.gate.data && !op->source.norm.weight ? op->source.width / op->block : 1};
    for_each_item(pool, rotate_item, &job, rows_in(step, op->per_output) * job.items_per_row);
}
