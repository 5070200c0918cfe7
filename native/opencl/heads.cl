// The heads of an Attention op's inputs: normed, rotated, and for keys and values stored.
// A work-item takes four dimensions and works out for itself what it needs of the others, so nothing here waits.

typedef struct {
    ulong q, k, v, out;  // k and v are ABSENT if an earlier op has stored them
    ulong parts;  // [generated token][head][part][head_size, highest score, total, two unused]
    Norm q_norm, k_norm, v_norm;  // a negative eps means none, and one may be without weights
    Layer kv;
    uint sharing;  // query heads for each KV head
    uint first_pair, pairs, interleaved, most_parts;
    uint quads;  // that a work-group has room for
    uint causal, gated, growth_period;
    float scale, growth;
    uint per_output;  // q and out have a row for each output, which is attended for as if it were generated
} Attention;

typedef struct {
    global const float *values;
    global const float2 *turns;
    ulong weight;
    float factor;
    uint pairs, interleaved;
} Head;

ROUTINE Head head_at(global const float *values, global const Token *token, Attention op, Norm norm, uint pairs) {
    Head head = {values, (global const float2 *)(token + 1) + op.first_pair, norm.weight, 1.0f, pairs, op.interleaved};
    if (norm.eps >= 0.0f) {
        float4 squares = 0.0f;
#pragma unroll 4
        for (uint i = 0; i < op.kv.head_size / 4; i++) {
            float4 x = ((global const float4 *)values)[i];
            squares = fma(x, x, squares);
        }
        head.factor = inverse_rms(sum_of_4(squares), op.kv.head_size, norm);
    }
    return head;
}

INLINE float normed(Cursor *weights, Head head, uint i) {
    float x = head.values[i] * head.factor;
    return head.weight == ABSENT ? x : x * vector_element(weights, head.weight, i);
}

INLINE float rotated(Cursor *weights, Head head, uint i) {
    float x = normed(weights, head, i);
    if (i >= 2 * head.pairs) return x;
    bool second = head.interleaved ? i % 2 : i >= head.pairs;
    uint apart = head.interleaved ? 1 : head.pairs, first = second ? i - apart : i;
    float2 turn = head.turns[head.interleaved ? i / 2 : first];
    return x * turn.x + normed(weights, head, second ? first : i + apart) * (second ? turn.y : -turn.y);
}

ROUTINE float4 four_of(Cursor *weights, Head head, uint i) {
    return (float4)(rotated(weights, head, i), rotated(weights, head, i + 1), rotated(weights, head, i + 2),
                    rotated(weights, head, i + 3));
}

// A token has head_size / 2 tasks for each KV head: its key's, then its value's.
ROUTINE void store_task(Cursor weights, global uchar *scratch, Attention op, uint row, uint kv_head, uint task) {
    uint size = op.kv.head_size, side = 4 * task < size ? KEYS : VALUES, dimension = 4 * task - side * size;
    global const Token *token = TOKEN(row);
    global const float *values = ROW(side == KEYS ? op.k : op.v, op.kv.heads * size, row) + kv_head * size;
    Norm norm = {side == KEYS ? op.k_norm.weight : ABSENT, side == KEYS ? op.k_norm.eps : op.v_norm.eps};
    Head head = head_at(values, token, op, norm, side == KEYS ? op.pairs : 0);

    float4 mine = 0.0f;
    uint largest = 0, first = dimension - dimension % SCALED_TOGETHER;
#pragma unroll 1
    for (uint i = first; i < min(first + SCALED_TOGETHER, size); i += 4) {
        float4 x = four_of(&weights, head, i);
        largest = max(largest, largest_of_4(x));
        if (i == dimension) mine = x;
    }
    Cache cache = cache_of(weights, scratch, op.kv, token);
    store_four(line_at(&cache, op.kv, side, kv_head, token->position, dimension), mine, dimension, largest);
}
