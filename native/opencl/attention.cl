// An Attention op: `store_kv`, then `attend`. Both take a work-group for each (head, token).

#define MAX_HEAD_SIZE 256

typedef struct {
    ulong q, k, v, out;
    Norm q_norm, k_norm;
    Layer kv;
    uint heads, pairs, interleaved, unused;
} Attention;

// Leaves a head in local memory, normed and rotated.
INLINE void load_head(local float *head, global const float *from, Attention op, Norm norm, Cursor *weights,
                      global const Token *token, local float *shared) {
    uint item = get_local_id(0);
    float squares = 0.0f;
    for (uint i = item; i < op.kv.head_size; i += GROUP_SIZE) squares += from[i] * from[i];
    float factor = inverse_rms(squares, op.kv.head_size, norm, shared);
    for (uint i = item; i < op.kv.head_size; i += GROUP_SIZE) {
        head[i] = norm.weight == ABSENT ? from[i] : from[i] * factor * vector_element(weights, norm.weight, i);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint pair = item; pair < op.pairs; pair += GROUP_SIZE) {
        uint first = op.interleaved ? 2 * pair : pair, second = first + (op.interleaved ? 1 : op.pairs);
        float2 turn = ((global const float2 *)(token + 1))[pair];
        float x = head[first], y = head[second];
        head[first] = x * turn.x - y * turn.y;
        head[second] = x * turn.y + y * turn.x;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

GROUP_KERNEL void store_kv(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Attention op) {
    local float key[MAX_HEAD_SIZE], value[MAX_HEAD_SIZE], shared[GROUP_SIZE];
    uint kv_head = get_group_id(0), row = get_global_id(1), width = op.kv.heads * op.kv.head_size;
    global const Token *token = TOKEN(row);
    Cursor weights = CURSOR(TABLE(weight_table));
    global const float *from = ROW(op.v, width, row) + kv_head * op.kv.head_size;
    for (uint i = get_local_id(0); i < op.kv.head_size; i += GROUP_SIZE) value[i] = from[i];
    load_head(key, ROW(op.k, width, row) + kv_head * op.kv.head_size, op, op.k_norm, &weights, token, shared);

    Cache cache = CACHE(TABLE(token->kv_table));
    for (uint i = get_local_id(0); i < op.kv.head_size; i += GROUP_SIZE) {
        store_element(line_at(&cache, op.kv, KEYS, kv_head, token->position, i), key, i, op.kv.head_size);
        store_element(line_at(&cache, op.kv, VALUES, kv_head, token->position, i), value, i, op.kv.head_size);
    }
}

INLINE float score(local const float *query, Cache *cache, Attention op, uint kv_head, uint position) {
    float16 sums = 0.0f;
    for (uint i = 0; i < op.kv.head_size; i += 16) {
        sums += vload16(0, query + i) * load_slice(line_at(cache, op.kv, KEYS, kv_head, position, i));
    }
    float8 eight = sums.lo + sums.hi;
    float4 four = eight.lo + eight.hi;
    return ((four.x + four.z) + (four.y + four.w)) / sqrt((float)op.kv.head_size);
}

// Goes through the context GROUP_SIZE positions at a time, with a running softmax: a work-item scores
// a position, then sums the values of a dimension. Nothing past the token's own position is read.
GROUP_KERNEL void attend(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Attention op) {
    local float query[MAX_HEAD_SIZE], mixed[MAX_HEAD_SIZE], scores[GROUP_SIZE], shares[GROUP_SIZE], shared[GROUP_SIZE];
    uint item = get_local_id(0), head = get_group_id(0), row = get_global_id(1), width = op.heads * op.kv.head_size;
    uint kv_head = head / (op.heads / op.kv.heads);
    global const Token *token = TOKEN(row);
    Cursor weights = CURSOR(TABLE(weight_table));
    load_head(query, ROW(op.q, width, row) + head * op.kv.head_size, op, op.q_norm, &weights, token, shared);

    global const uint *kv_table = TABLE(token->kv_table);
    uint context = token->position + 1;
    float highest = -INFINITY, total = 0.0f;
    for (uint i = item; i < op.kv.head_size; i += GROUP_SIZE) mixed[i] = 0.0f;
    for (uint first = 0; first < context; first += GROUP_SIZE) {
        uint count = min(context - first, (uint)GROUP_SIZE);
        Cache keys = CACHE(kv_table);
        if (item < count) scores[item] = score(query, &keys, op, kv_head, first + item);
        barrier(CLK_LOCAL_MEM_FENCE);

        // A NaN score is passed over here, but not by its own exponential.
        float before = highest;
        for (uint j = 0; j < count; j++) highest = scores[j] > highest ? scores[j] : highest;
        float fade = exp(before - highest), share = item < count ? exp(scores[item] - highest) : 0.0f;
        shares[item] = share;
        total = total * fade + group_sum(share, shared);

        Cache values = CACHE(kv_table);
        for (uint i = item; i < op.kv.head_size; i += GROUP_SIZE) {
            float sum = 0.0f;
            for (uint start = 0; start < count; start += KV_BLOCK_TOKENS) {
                Line line = line_at(&values, op.kv, VALUES, kv_head, first + start, i);
                uint in_line = min(count - start, (uint)KV_BLOCK_TOKENS);
                float line_sum = 0.0f;
                for (uint j = 0; j < in_line; j++) line_sum += shares[start + j] * load_element(line, j);
                sum += line_sum;
            }
            mixed[i] = mixed[i] * fade + sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (uint i = item; i < op.kv.head_size; i += GROUP_SIZE)
        ROW(op.out, width, row)[head * op.kv.head_size + i] = mixed[i] / total;
}
