// The ops that carry a state from token to token. Each takes a sequence's tokens one at a time, with the same
// arithmetic for prompts and replies, so no result depends on where a step ends.
#pragma once
#include "source.h"

enum { MOST_TAPS = 8, CONVOLVED_COLUMNS = 256 };

typedef struct { const nx_step *step; const nx_convolution *op; } convolution_job;

// The state is (taps - 1, width), the oldest token first.
INLINE void convolve(const nx_convolution *op, const nx_sequence *sequence, int first, int taps) {
    const int width = op->source.width, count = min(CONVOLVED_COLUMNS, width - first);
    _Alignas(64) float weights[MOST_TAPS][CONVOLVED_COLUMNS], inputs[MOST_TAPS][CONVOLVED_COLUMNS];
    for (int tap = 0; tap < taps; tap++) {
        memset(weights[tap], 0, sizeof weights[tap]);
        memset(inputs[tap], 0, sizeof inputs[tap]);
    }
    for (int i = 0; i < count; i++) for (int tap = 0; tap < taps; tap++)
        weights[tap][i] = load_float((const float *)op->weights + (size_t)(first + i) * taps + tap);
    const size_t at = op->state_offset + first * sizeof(float), row_bytes = width * sizeof(float);
    for (int tap = 0; sequence->state && tap < taps - 1; tap++)
        memcpy(inputs[tap], sequence->state + at + tap * row_bytes, count * sizeof(float));

    for (int token = sequence->first_token; token < sequence->first_token + sequence->count; token++) {
        const source_row row = open_row(&op->source, token);
        float *out = row_of(op->out, token) + first;
        for (int i = 0; i < count; i += LANES) {
            floats later = gated(&row, first + i), sum = later * load_floats(weights[taps - 1] + i);
            for (int tap = taps - 2; tap >= 0; tap--) {
                const floats x = load_floats(inputs[tap] + i);
                sum = multiply_add(x, load_floats(weights[tap] + i), sum);
                store_floats(inputs[tap] + i, later);
                later = x;
            }
            store_some(out + i, count - i, op->silu ? times_sigmoid(sum, sum) : sum);
        }
    }
    for (int tap = 0; tap < taps - 1; tap++)
        memcpy(sequence->next_state + at + tap * row_bytes, inputs[tap], count * sizeof(float));
}

static void convolution_item(const void *job, int item) {
    const convolution_job *j = job;
    const nx_sequence *sequence = j->step->sequences + item % j->step->sequence_count;
    const int first = item / j->step->sequence_count * CONVOLVED_COLUMNS;
    if (j->op->taps == 4) convolve(j->op, sequence, first, 4);  // known, the weights are transposed in vectors
    else convolve(j->op, sequence, first, j->op->taps);
}

static void run_convolution(nx_pool *pool, const nx_step *step, const nx_convolution *op) {
    const int items = divide_up(op->source.width, CONVOLVED_COLUMNS) * step->sequence_count;
    for_each_item(pool, convolution_item, &(convolution_job){step, op}, items);
}

// A head's state lies as strips of (key columns, STRIP value columns), so nothing is summed across lanes, and a
// strip stays in the first-level cache for a stretch of tokens.
enum { STRIP = 32, STRIP_VECTORS = STRIP / LANES, STRETCH_TOKENS = 32 };

typedef struct { const nx_step *step; const nx_delta_net *op; } delta_job;

static void normalize_keys(const void *job, int token) {
    const nx_delta_net *op = ((const delta_job *)job)->op;
    float *head = row_of(op->qkv, token);
    for (int i = 0; i < 2 * op->key_heads; i++, head += op->head_size)
        normalize(head, op->head_size, 1, op->norm.eps, head);
}

typedef struct { const float *q, *k, *v; float *out, decay, beta; } delta_token;

INLINE delta_token open_delta_token(const nx_delta_net *op, int token, int head, int out_head) {
    const float *q = row_of(op->qkv, token) + head % op->key_heads * op->head_size;
    const float alpha = row_of(op->alpha, token)[head] + load_float((const float *)op->alpha_bias + head);
    const float softplus = alpha > 20 ? alpha : log1pf(expf(alpha));
    return (delta_token){
        .q = q,
        .k = q + op->key_heads * op->head_size,
        .v = row_of(op->qkv, token) + (2 * op->key_heads + head) * op->head_size,
        .out = row_of(op->out, token) + out_head * op->head_size,
        .decay = exponential(splat(load_float((const float *)op->rates + head) * softplus))[0],
        .beta = times_sigmoid(splat(1), splat(row_of(op->beta, token)[head]))[0],
    };
}

INLINE void advance_strip(delta_token t, int size, int column, const float *from, float *to) {
    floats recalled[2][STRIP_VECTORS] = {0}, change[STRIP_VECTORS], out[STRIP_VECTORS] = {0};
    for (int i = 0; i < size; i += 2) EACH(odd, 2) EACH(v, STRIP_VECTORS) {
        const floats state = load_floats(from + (i + odd) * STRIP + v * LANES);
        recalled[odd][v] = multiply_add(splat(t.k[i + odd]), state, recalled[odd][v]);
    }
    EACH(v, STRIP_VECTORS)
        change[v] = (load_floats(t.v + column + v * LANES) - (recalled[0][v] + recalled[1][v]) * t.decay) * t.beta;
    for (int i = 0; i < size; i++) {
        const floats k = splat(t.k[i]), q = splat(t.q[i]);
        __builtin_prefetch(from + (size + i) * STRIP);
        __builtin_prefetch(from + (size + i) * STRIP + 16);
        EACH(v, STRIP_VECTORS) {
            const floats state = multiply_add(k, change[v], load_floats(from + i * STRIP + v * LANES) * t.decay);
            store_floats(to + i * STRIP + v * LANES, state);
            out[v] = multiply_add(q, state, out[v]);
        }
    }
    EACH(v, STRIP_VECTORS) store_floats(t.out + column + v * LANES, out[v]);
}

// An item is one value head of one sequence.
static void delta_item(const void *job, int item) {
    const delta_job *j = job;
    const nx_delta_net *op = j->op;
    const nx_sequence *sequence = j->step->sequences + item % j->step->sequence_count;
    const int size = op->head_size, head = item / j->step->sequence_count;
    const int out_head = op->grouped ? head / op->key_heads + head % op->key_heads * (op->heads / op->key_heads) : head;
    const size_t head_bytes = (size_t)size * size * sizeof(float), at = op->state_offset + head * head_bytes;
    float *next = (float *)(sequence->next_state + at);
    const float *state = sequence->state ? (const float *)(sequence->state + at) : memset(next, 0, head_bytes);

    const int stop = sequence->first_token + sequence->count;
    for (int first = sequence->first_token; first < stop; first += STRETCH_TOKENS, state = next) {
        const int count = min(STRETCH_TOKENS, stop - first);
        delta_token tokens[STRETCH_TOKENS];
        for (int t = 0; t < count; t++) tokens[t] = open_delta_token(op, first + t, head, out_head);
        for (int column = 0; column < size; column += STRIP) for (int t = 0; t < count; t++)
            advance_strip(tokens[t], size, column, (t ? next : state) + column * size, next + column * size);
        for (int t = 0; t < count; t++) {
            // The norm cancels the 1 / sqrt(size) that was left out, but for its epsilon.
            const nx_norm norm = {op->norm.weight, op->norm.eps * size};
            const source_row row = open_row(&(nx_source){.value = {tokens[t].out, 0}, .norm = norm, .width = size}, 0);
            const float *gates = row_of(op->gate, first + t) + head * size;
            for (int i = 0; i < size; i += LANES) {
                const floats gate = load_floats(gates + i);
                store_floats(tokens[t].out + i, read_row(&row, i) * times_sigmoid(gate, gate));
            }
        }
    }
}

static void run_delta_net(nx_pool *pool, const nx_step *step, const nx_delta_net *op) {
    const delta_job job = {step, op};
    for_each_item(pool, normalize_keys, &job, step->tokens);
    for_each_item(pool, delta_item, &job, op->heads * step->sequence_count);
}
