// The Attention op. As kv.h lays out keys and values, scores and outputs are both "broadcast a float,
// multiply a stored row", with no sum across lanes, and so come out the same however the queries are tiled.
#pragma once
#include "kv.h"
#include "source.h"

enum {
    SEGMENT = 4 * BLOCK,  // positions between two updates of the running softmax
    SMALLEST_PART = 2 * SEGMENT,
    QUERIES = 24,  // in an item
};

typedef struct { const nx_step *step; const nx_attention *op; int group, items_per_head; } attention_job;

static void norm_and_rotate(const attention_job *j, nx_buffer from, nx_norm norm, int token, int column, float *out) {
    const nx_attention *op = j->op;
    from.data += column;
    evaluate(&(nx_source){.value = from, .norm = norm, .width = op->head_size}, token, out);
    const int count = op->rope_pairs;
    if (op->per_output) token = j->step->output_rows[token];
    const float *restrict turn = j->step->rope + 2 * ((size_t)token * j->step->rope_pairs + op->first_pair);
#define ROTATE(first, second)                                        \
    for (int i = 0; i < count; i++) {                                \
        float a = out[first], b = out[second];                       \
        out[first] = a * turn[2 * i] - b * turn[2 * i + 1];          \
        out[second] = a * turn[2 * i + 1] + b * turn[2 * i];         \
    }
    if (op->rope_interleaved) ROTATE(2 * i, 2 * i + 1) else ROTATE(i, i + count)
#undef ROTATE
}

// An item is BLOCK of the step's tokens, for one KV head.
static void store_item(const void *job, int item) {
    const attention_job *j = job;
    const nx_attention *op = j->op;
    const int chunks = divide_up(j->step->tokens, BLOCK), kv_head = item / chunks, first = item % chunks * BLOCK;
    const nx_run *run = j->step->runs;
    for (int token = first; token < min(first + BLOCK, j->step->tokens); token++) {
        while (token >= run->first_token + run->count) run++;
        int position = run->position + token - run->first_token, slot = position % BLOCK;
        uint8_t *keys = keys_in(op->kv_type, op, run, kv_head, position);
        const float *value = row_of(op->v, token) + kv_head * op->head_size;
        float key[LARGEST_HEAD], normed[LARGEST_HEAD];
        norm_and_rotate(j, op->k, op->k_norm, token, kv_head * op->head_size, key);
        if (op->norms_values) {
            normalize(value, op->head_size, op->head_size, op->v_eps, normed);
            value = normed;
        }
        if (op->kv_type == NX_KV_F16) store_token(NX_KV_F16, key, value, op->head_size, keys, slot);
        else store_token(NX_KV_Q8_0, key, value, op->head_size, keys, slot);
    }
}

// out (rows, vectors) = a (rows, depth) @ b (depth, vectors), on top of `out` if `adds`.
typedef struct {
    const float *a;
    const uint8_t *b, *upcoming;  // `upcoming` is fetched at the pace that b is read
    float *out;
    int a_stride, b_stride, out_stride, depth;
    const uint8_t *scales;  // halves that multiply b's columns, if `scaled`
} product;

INLINE void multiply_stored_for(nx_kv_type type, product p, int rows, int vectors, bool scaled, bool adds) {
    floats sums[QUERY_ROWS][BLOCK / LANES];
    EACH(r, rows) EACH(v, vectors) sums[r][v] = splat(0);
    for (int i = 0; i < p.depth; i++) {
        __builtin_prefetch(p.upcoming + i * BLOCK * element_bytes(type));
        EACH(v, vectors) {
            floats b = load_elements(type, p.b + (i * p.b_stride + v * LANES) * element_bytes(type));
            EACH(r, rows) sums[r][v] = multiply_add(splat(p.a[r * p.a_stride + i]), b, sums[r][v]);
        }
    }
    EACH(r, rows) EACH(v, vectors) {
        float *out = p.out + r * p.out_stride + v * LANES;
        floats sum = scaled ? sums[r][v] * load_halves(p.scales + 2 * v * LANES) : sums[r][v];
        store_floats(out, adds ? sum + load_floats(out) : sum);
    }
}

INLINE void multiply_stored(nx_kv_type type, product p, int rows, int vectors, bool scaled, bool adds) {
    for (int count; rows > 0; rows -= count, p.a += count * p.a_stride, p.out += count * p.out_stride) {
        count = rows == QUERY_ROWS + 1 ? divide_up(rows, 2) : min(rows, QUERY_ROWS);
        EACH(n, QUERY_ROWS) if (count == n + 1) multiply_stored_for(type, p, n + 1, vectors, scaled, adds);
    }
}

// Queries that share a KV head, and their softmax so far: out / total, with weights relative to `largest`.
typedef struct {
    _Alignas(64) float q[QUERIES * LARGEST_HEAD], out[QUERIES * LARGEST_HEAD], scores[QUERIES][SEGMENT];
    float largest[QUERIES], total[QUERIES];
    int first[QUERIES], stop[QUERIES];  // of the positions that each may see
    int count;
} query_tile;

// Turns a query's scores for the `width` positions from `start` into weights.
INLINE void update_softmax(query_tile *tile, int query, int start, int width, int head_size) {
    const int first = tile->first[query] - start, stop = tile->stop[query] - start;
    float *scores = tile->scores[query];
    if (first >= width) {
        memset(scores, 0, width * sizeof(float));
        return;
    }
    floats largest = splat(tile->largest[query]), total = splat(0);
    for (int i = 0; i < width; i += LANES) {
        floats score = load_floats(scores + i);
        if (i < first || i + LANES > stop) {
            ints visible = (lane_numbers() >= first - i) & (lane_numbers() < stop - i);
            store_floats(scores + i, score = choose(visible, score, splat(-INFINITY)));
        }
        largest = larger(largest, score);
    }
    float now_largest = largest_lane(largest);
    for (int i = 0; i < width; i += LANES) {
        floats weight = exponential(load_floats(scores + i) - now_largest);
        store_floats(scores + i, weight);
        total += weight;
    }
    if (now_largest != tile->largest[query]) {
        floats shrink = exponential(splat(tile->largest[query] - now_largest));
        float *out = tile->out + query * head_size;
        for (int d = 0; d < head_size; d += LANES) store_floats(out + d, load_floats(out + d) * shrink);
        tile->total[query] *= shrink[0];
        tile->largest[query] = now_largest;
    }
    tile->total[query] += sum_of_lanes(total);
}

// A q8_0 key's scales multiply the sums over its groups, and a value's multiply its weights, so that the
// inner loop only converts. `keys` and `values` are sides of a block, and `upcoming` the next side to be read.
INLINE void score_block(nx_kv_type type, query_tile *tile, int block, const uint8_t *keys, const uint8_t *upcoming,
                        int size) {
    const bool scaled = type == NX_KV_Q8_0;
    const int depth = scaled ? KV_GROUP : size;
    for (int d = 0; d < size; d += depth) {
        const int at = d * BLOCK * element_bytes(type);
        product scores = {tile->q + d, keys + at, upcoming + at, tile->scores[0] + block * BLOCK,
                          size, BLOCK, SEGMENT, min(depth, size - d), keys + scales_offset(size, d)};
        if (scaled) __builtin_prefetch(upcoming + scales_offset(size, d));
        multiply_stored(type, scores, tile->count, BLOCK / LANES, scaled, scaled && d > 0);
    }
}

INLINE void mix_block(nx_kv_type type, query_tile *tile, int block, const uint8_t *values, const uint8_t *upcoming,
                      int size, int tokens) {
    for (int d = 0; d < size; d += KV_GROUP) {
        const int at = d * element_bytes(type);
        product outputs = {tile->scores[0] + block * BLOCK, values + at, upcoming + at * BLOCK, tile->out + d,
                           SEGMENT, size, size, tokens, NULL};
        _Alignas(64) float weights[QUERIES][BLOCK];
        if (type == NX_KV_Q8_0) {
            __builtin_prefetch(upcoming + scales_offset(size, d));
            for (int query = 0; query < tile->count; query++) EACH(v, BLOCK / LANES) {
                floats scales = load_halves(values + scales_offset(size, d) + 2 * v * LANES);
                store_floats(weights[query] + v * LANES, load_floats(outputs.a + query * SEGMENT + v * LANES) * scales);
            }
            outputs.a = weights[0], outputs.a_stride = BLOCK;
        }
        if (size - d >= KV_GROUP) multiply_stored(type, outputs, tile->count, KV_GROUP / LANES, false, true);
        else multiply_stored(type, outputs, tile->count, KV_GROUP / LANES / 2, false, true);
    }
}

INLINE void attend(nx_kv_type type, const nx_attention *op, const nx_run *run, int kv_head, int start, int stop,
                   query_tile *tile) {
    const int size = op->head_size;
    for (; start < stop; start += SEGMENT) {
        const int count = min(SEGMENT, stop - start), blocks = divide_up(count, BLOCK);
        const int gone = max(0, tile->first[0] - start) / BLOCK;  // blocks that the window has passed
        // What is read, in order: the segment's keys, its values, the next segment's first keys.
        const uint8_t *order[2 * SEGMENT / BLOCK + 1];
        for (int b = gone; b < blocks; b++) {
            order[b] = keys_in(type, op, run, kv_head, start + b * BLOCK);
            order[blocks - gone + b] = order[b] + side_bytes(type, size);
        }
        order[2 * blocks - gone] = keys_in(type, op, run, kv_head, min(start + SEGMENT, stop - 1));

        for (int b = gone; b < blocks; b++) score_block(type, tile, b, order[b], order[b + 1], size);
        for (int query = 0; query < tile->count; query++) update_softmax(tile, query, start, blocks * BLOCK, size);
        const uint8_t **values = order + blocks - gone;
        for (int b = gone; b < blocks; b++)
            mix_block(type, tile, b, values[b], values[b + 1], size, min(BLOCK, count - b * BLOCK));
    }
}

INLINE int first_seen(const nx_attention *op, int position) {
    return op->window ? max(0, position + 1 - op->window) : 0;
}

// Segments begin at the same positions for every query, so that its sums never depend on its tile.
INLINE int first_segment(const nx_attention *op, int position) { return first_seen(op, position) / SEGMENT * SEGMENT; }

INLINE int span_of(const attention_job *j, const nx_run *run) {
    return run->position + run->count - first_segment(j->op, run->position);
}

// A generated token has few queries, so its context is cut into parts to keep the threads busy.
// The cut depends on its position alone.
INLINE int part_positions(const attention_job *j, const nx_run *run) {
    int length = span_of(j, run);
    if (run->first_token >= j->step->generated) return length;
    return max(SMALLEST_PART, divide_up(length, NX_MOST_CONTEXT_PARTS * SEGMENT) * SEGMENT);
}

INLINE int parts_of(const attention_job *j, const nx_run *run) {
    return divide_up(span_of(j, run), part_positions(j, run));
}

INLINE int items_of(const attention_job *j, const nx_run *run) {
    return parts_of(j, run) * divide_up(run->count * j->group, QUERIES);
}

// A part's output, then its largest score and its total.
INLINE float *partial_of(const attention_job *j, int token, int head, int part) {
    size_t index = ((size_t)token * j->op->heads + head) * NX_MOST_CONTEXT_PARTS + part;
    return (float *)j->step->workspace + index * (j->op->head_size + 2);
}

INLINE void store_output(const nx_attention *op, int token, int head, int d, floats value) {
    if (op->gated) value = times_sigmoid(value, load_floats(row_of(op->q, token) + (2 * head + 1) * op->head_size + d));
    store_floats(row_of(op->out, token) + head * op->head_size + d, value);
}

static void attend_item(const void *job, int item) {
    const attention_job *j = job;
    const nx_attention *op = j->op;
    const int size = op->head_size, kv_head = item / j->items_per_head;
    const nx_run *run = j->step->runs;
    for (item %= j->items_per_head; item >= items_of(j, run); run++) item -= items_of(j, run);
    const int parts = parts_of(j, run), part = item % parts, first_query = item / parts * QUERIES;

    query_tile tile;
    int tokens[QUERIES], heads[QUERIES];
    tile.count = min(QUERIES, run->count * j->group - first_query);
    for (int i = 0; i < tile.count; i++) {
        int in_run = (first_query + i) / j->group;
        tokens[i] = run->first_token + in_run;
        heads[i] = kv_head * j->group + (first_query + i) % j->group;
        tile.first[i] = first_seen(op, run->position + in_run);
        tile.stop[i] = run->position + (op->causal ? in_run + 1 : run->count);
        tile.largest[i] = -INFINITY;
        tile.total[i] = 0;
        norm_and_rotate(j, op->q, op->q_norm, tokens[i], heads[i] * size << op->gated, tile.q + i * size);
        const int periods = (run->position + in_run) / op->growth_period;
        const float scale = op->growth ? op->scale * (1 + op->growth * log1pf(periods)) : op->scale;
        for (int d = i * size; d < (i + 1) * size; d += LANES) {
            store_floats(tile.q + d, load_floats(tile.q + d) * scale);
            store_floats(tile.out + d, splat(0));
        }
    }
    const int start = first_segment(op, run->position + first_query / j->group) + part * part_positions(j, run);
    const int stop = min(start + part_positions(j, run), tile.stop[tile.count - 1]);
    if (op->kv_type == NX_KV_F16) attend(NX_KV_F16, op, run, kv_head, start, stop, &tile);
    else attend(NX_KV_Q8_0, op, run, kv_head, start, stop, &tile);

    for (int i = 0; i < tile.count; i++) {
        const float *out = tile.out + i * size;
        if (parts == 1) {
            const float factor = 1 / tile.total[i];
            for (int d = 0; d < size; d += LANES)
                store_output(op, tokens[i], heads[i], d, load_floats(out + d) * factor);
            continue;
        }
        float *partial = partial_of(j, tokens[i], heads[i], part);
        memcpy(partial, out, size * sizeof(float));
        partial[size] = tile.largest[i], partial[size + 1] = tile.total[i];
    }
}

// An item is the queries of one generated token that share a KV head.
static void merge_item(const void *job, int item) {
    const attention_job *j = job;
    const int size = j->op->head_size, token = item % j->step->generated, kv_head = item / j->step->generated;
    const int parts = parts_of(j, j->step->runs + token);
    if (parts == 1) return;
    for (int head = kv_head * j->group; head < (kv_head + 1) * j->group; head++) {
        float largest = -INFINITY, total = 0, shares[NX_MOST_CONTEXT_PARTS];
        for (int part = 0; part < parts; part++) largest = fmaxf(largest, partial_of(j, token, head, part)[size]);
        for (int part = 0; part < parts; part++) {
            const float *partial = partial_of(j, token, head, part);
            shares[part] = exponential(splat(partial[size] - largest))[0];
            total += shares[part] * partial[size + 1];
        }
        for (int d = 0; d < size; d += LANES) {
            floats sum = splat(0);
            for (int part = 0; part < parts; part++)
                sum = multiply_add(splat(shares[part]), load_floats(partial_of(j, token, head, part) + d), sum);
            store_output(j->op, token, head, d, sum / total);
        }
    }
}

static void attend_runs(nx_pool *pool, const nx_step *step, const nx_attention *op) {
    attention_job job = {step, op, op->heads / op->kv_heads, 0};
    bool any_cut = false;
    for (const nx_run *run = step->runs; run < step->runs + step->run_count; run++) {
        job.items_per_head += items_of(&job, run);
        any_cut |= parts_of(&job, run) > 1;
    }
    if (op->k.data) for_each_item(pool, store_item, &job, op->kv_heads * divide_up(step->tokens, BLOCK));
    for_each_item(pool, attend_item, &job, op->kv_heads * job.items_per_head);
    if (any_cut) for_each_item(pool, merge_item, &job, op->kv_heads * step->generated);
}

// Queries for the outputs alone make a step of their own, in which each is a generated token.
static void run_attention(nx_pool *pool, const nx_step *step, const nx_attention *op) {
    if (!op->per_output) {
        attend_runs(pool, step, op);
        return;
    }
    nx_run runs[step->outputs + 1];
    const nx_run *run = step->runs;
    for (int output = 0; output < step->outputs; output++) {
        const int token = step->output_rows[output];
        while (token >= run->first_token + run->count) run++;
        runs[output] = (nx_run){output, 1, run->position + token - run->first_token, run->kv_blocks, run->window_blocks};
    }
    nx_step outputs = *step;
    outputs.tokens = outputs.generated = outputs.run_count = step->outputs;
    outputs.runs = runs;
    attend_runs(pool, &outputs, op);
}
