// The Experts op. A pick is one row's choice of one expert. The picks are sorted by expert, so each expert is
// two ordinary Linear ops on its own stretch of them, and the threads share out all the experts' items at once.
#pragma once
#include "linear.h"

enum { MOST_USED = 16 };

typedef struct { int32_t expert, place; float weight; } row_pick;
typedef struct { nx_linear op; linear_job job; int first_items[2]; } expert_part;

// How the workspace is divided. It lasts from NX_ROUTE to NX_MIX.
typedef struct {
    int32_t *counts, *ends;     // of each expert's picks
    row_pick *picks;            // by row
    int32_t *rows;              // from here on, by place
    nx_buffer gate, up, result;
    expert_part *parts;
    uint8_t *inputs;
} expert_room;

INLINE void *take_room(uintptr_t *next, size_t size) {
    const uintptr_t start = *next;
    *next += (size + 63) / 64 * 64;
    return (void *)start;
}

INLINE nx_buffer take_rows(uintptr_t *next, size_t rows, int width) {
    const size_t stride = (divide_up(width, 16) | 1) * 16;
    return (nx_buffer){take_room(next, rows * stride * sizeof(float)), stride};
}

static expert_room divide_room(const nx_expert_shape *shape, int rows, void *workspace) {
    const size_t picks = (size_t)rows * shape->used;
    uintptr_t next = (uintptr_t)workspace;
    expert_room room;
    room.counts = take_room(&next, shape->count * sizeof(int32_t));
    room.ends = take_room(&next, shape->count * sizeof(int32_t));
    room.picks = take_room(&next, picks * sizeof(row_pick));
    room.rows = take_room(&next, picks * sizeof(int32_t));
    room.gate = take_rows(&next, picks, shape->inner_width);
    room.up = take_rows(&next, picks, shape->inner_width);
    room.result = take_rows(&next, picks, shape->out_width);
    room.parts = take_room(&next, min(shape->count, picks) * sizeof(expert_part));
    room.inputs = take_room(&next, 0);
    return room;
}

static size_t experts_bytes(const nx_expert_shape *shape, int tokens, int generated) {
    // Each expert may leave a tile unfilled, and its inputs begin on a cache line.
    const int picks = tokens * shape->used, experts = min(shape->count, picks), slots = picks + experts * TILE_TOKENS;
    const int decoded = shape->decodes_prompts ? picks : generated * shape->used;
    const size_t up = input_bytes(shape->up_type, shape->width, slots, decoded);
    const size_t down = input_bytes(shape->down_type, shape->inner_width, slots, decoded);
    return (uintptr_t)divide_room(shape, tokens, NULL).inputs + (up > down ? up : down) + 64 * experts;
}

typedef struct { const nx_experts *op; expert_room room; int rows, parts; } experts_job;

INLINE experts_job open_experts(const nx_step *step, const nx_experts *op) {
    const int rows = rows_in(step, op->per_output);
    return (experts_job){op, divide_room(&op->shape, rows, step->workspace), rows, 0};
}

// A NaN ranks highest, so that it spoils the row's result and is not lost.
static void pick_experts(const void *job, int row) {
    const experts_job *j = job;
    const int used = j->op->shape.used;
    const float *logits = row_of(j->op->logits, row);
    row_pick *picks = j->room.picks + row * used;
    float ranks[MOST_USED + 1];
    int best[MOST_USED + 1];
    for (int expert = 0; expert < j->op->shape.count; expert++) {
        const float rank = isnan(logits[expert]) ? INFINITY : logits[expert];
        int at = min(expert, used);
        for (; at && ranks[at - 1] < rank; at--) ranks[at] = ranks[at - 1], best[at] = best[at - 1];
        ranks[at] = rank, best[at] = expert;
    }
    float total = 0;
    for (int i = 0; i < used; i++) {
        picks[i].expert = best[i];
        total += picks[i].weight = expf(logits[best[i]] - logits[best[0]]);
    }
    for (int i = 0; i < used; i++)
        picks[i].weight *= (j->op->scales ? load_float((const float *)j->op->scales + best[i]) : 1) / total;
}

static void run_route(nx_pool *pool, const nx_step *step, const nx_experts *op) {
    const experts_job job = open_experts(step, op);
    const expert_room room = job.room;
    const int picks = job.rows * op->shape.used;
    for_each_item(pool, pick_experts, &job, job.rows);
    memset(room.counts, 0, op->shape.count * sizeof(int32_t));
    for (int i = 0; i < picks; i++) room.counts[room.picks[i].expert]++;
    for (int expert = 0, start = 0; expert < op->shape.count; start += room.counts[expert++]) room.ends[expert] = start;
    for (int i = 0; i < picks; i++) {
        room.picks[i].place = room.ends[room.picks[i].expert]++;
        room.rows[room.picks[i].place] = i / op->shape.used;
    }
}

// The part that holds an item of the first or second phase, whose number becomes that within the part.
INLINE const linear_job *part_with(const experts_job *j, int phase, int *item) {
    const expert_part *part = j->room.parts;
    for (int left = j->parts; left > 1; left -= left / 2)
        if (part[left / 2].first_items[phase] <= *item) part += left / 2;
    *item -= part->first_items[phase];
    return &part->job;
}

static void quantize_for_expert(const void *job, int item) {
    const linear_job *part = part_with(job, 0, &item);
    quantize_item(part, item);
}

static void multiply_for_expert(const void *job, int item) {
    const linear_job *part = part_with(job, 1, &item);
    multiply_item(part, item);
}

INLINE nx_buffer from_row(nx_buffer buffer, int row) { return (nx_buffer){row_of(buffer, row), buffer.stride}; }

INLINE nx_linear expert_linear(const experts_job *j, int expert, int place, bool down) {
    const nx_experts *op = j->op;
    const nx_buffer gate = from_row(j->room.gate, place), up = from_row(j->room.up, place);
#define MATRIX(stack, count, to) {.weights = op->stack.first + expert * op->stack.stride, .rows = count, .out = to}
    nx_linear linear = {
        .source = op->source,
        .type = op->shape.up_type,
        .matrix_count = 2,
        .matrices = {MATRIX(gate, op->shape.inner_width, gate), MATRIX(up, op->shape.inner_width, up)},
    };
    if (down) linear = (nx_linear){
        .source = {.value = up, .gate = gate, .activation = op->activation, .width = op->shape.inner_width},
        .type = op->shape.down_type,
        .matrix_count = 1,
        .matrices = {MATRIX(down, op->shape.out_width, from_row(j->room.result, place))},
    };
#undef MATRIX
    linear.row_bytes = bytes_for(format_of(linear.type), linear.source.width);
    return linear;
}

static void run_experts(nx_pool *pool, const nx_step *step, const nx_experts *op) {
    for (int down = 0; down < 2; down++) {
        experts_job job = open_experts(step, op);
        uintptr_t next = (uintptr_t)job.room.inputs;
        int quantize_items = 0, multiply_items = 0;
        for (int expert = 0; expert < op->shape.count; expert++) {
            const int count = job.room.counts[expert], place = job.room.ends[expert] - count;
            if (!count || (step->experts && !step->experts[expert])) continue;
            int decoded = op->shape.decodes_prompts ? count : 0;
            while (decoded < count && job.room.rows[place + decoded] < decode_rows_in(step, op->per_output)) decoded++;
            expert_part *part = &job.room.parts[job.parts++];
            part->op = expert_linear(&job, expert, place, down);
            const size_t size = input_bytes(part->op.type, part->op.source.width, count - decoded, decoded);
            part->job = plan_linear(&part->op, decoded, count - decoded, take_room(&next, size));
            part->job.source_rows = down ? NULL : job.room.rows + place;
            part->first_items[0] = quantize_items, quantize_items += part->job.quantize_items;
            part->first_items[1] = multiply_items, multiply_items += part->job.multiply_items;
        }
        for_each_item(pool, quantize_for_expert, &job, quantize_items);
        for_each_item(pool, multiply_for_expert, &job, multiply_items);
    }
}

static void mix_row(const void *job, int row) {
    const experts_job *j = job;
    const int used = j->op->shape.used, width = j->op->shape.out_width;
    const row_pick *picks = j->room.picks + row * used;
    float *out = row_of(j->op->out, row);
    for (int i = 0; i < width; i += LANES) {
        floats sum = splat(0);
        for (const row_pick *p = picks; p < picks + used; p++)
            sum = multiply_add(splat(p->weight), load_some(row_of(j->room.result, p->place) + i, width - i, 0), sum);
        store_some(out + i, width - i, j->op->accumulate ? sum + load_some(out + i, width - i, 0) : sum);
    }
}

static void run_mix(nx_pool *pool, const nx_step *step, const nx_experts *op) {
    const experts_job job = open_experts(step, op);
    for_each_item(pool, mix_row, &job, job.rows);
}
