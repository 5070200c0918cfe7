// Attention with a running softmax, a tile of positions at a time.
//
// A work-group takes one KV head and some queries of one run, which are numbered [token][head that shares it], so
// each load of a key or value serves several heads and tokens. Queries go in fours, called quads, one to each lane
// of a float4. Every phase is a list of tasks that the work-items take in turn, and no sum depends on who does.

#ifdef GENERATED
// Few queries, so the context is shared among work-groups, and a tile's KV blocks among tasks.
#define TILE GENERATED_TILE
#define IN_PARTS 1
#define WIDE 1   // quads to a task, and positions to a task that scores
#define AHEAD 4  // slices of a key that are loaded at once
#else
#define TILE PROMPT_TILE
#define IN_PARTS 0
#define WIDE 2
#define AHEAD 1
#endif

#define VALUES_AHEAD (8 / WIDE)  // positions whose values are loaded at once
#define SEGMENT 8  // scores to a task of the softmax

typedef struct {
    uint kv_head, first_row, first_position, tokens;  // of the run
    uint first, count;                                // queries
    uint part;
    uint first_token;  // the same as first_row, unless rows are outputs
    local float4 *room;
} Work;

// What local memory holds for a quad, in float4s. attention_launches.py adds them up too.
typedef struct {
    local float4 *highest, *total, *fade, *peaks, *sums, *scores, *queries, *mixed;
    local uint4 *positions;
} Quad;

// The tasks among which a tile's KV blocks are shared. The largest heads give tasks enough as they are.
INLINE uint spread_of(uint size) { return IN_PARTS && size <= MOST_SPREAD_HEAD ? TILE / KV_BLOCK_TOKENS : 1; }

INLINE Quad quad_at(Work work, uint size, uint index) {
    uint segments = TILE / SEGMENT, padded = round_up(size, 64);
    uint mixed = IN_PARTS ? spread_of(size) * size : 0;
    local float4 *at = work.room + index * (4 + 2 * segments + TILE + padded + mixed);
    local float4 *scores = at + 4 + 2 * segments, *queries = scores + TILE;
    return (Quad){at, at + 1, at + 2, at + 4, at + 4 + segments, scores, queries, queries + padded,
                  (local uint4 *)(at + 3)};
}

#define QUAD(index) quad_at(work, op.kv.head_size, index)
#define LANE_OF(vector, query) (((local float *)(vector))[(query) % 4])

INLINE uint query_row(Work work, Attention op, uint query) {
    return work.first_row + (work.first + query) / op.sharing;
}

INLINE global const Token *query_token(global uchar *scratch, Work work, Attention op, uint query) {
    return TOKEN(work.first_token + (work.first + query) / op.sharing);
}

// The last that it sees.
INLINE uint query_position(Work work, Attention op, uint query) {
    return work.first_position + (op.causal ? (work.first + query) / op.sharing : work.tokens - 1);
}

INLINE uint query_head(Work work, Attention op, uint query) {
    return work.kv_head * op.sharing + (work.first + query) % op.sharing;
}

// Its gate follows, if it has one.
INLINE global const float *query_at(global uchar *scratch, Attention op, uint row, uint head) {
    return ROW(op.q, op.kv.head_size << op.gated, row * op.kv.heads * op.sharing + head);
}

INLINE global float4 *out_at(global uchar *scratch, Attention op, uint row, uint head) {
    return (global float4 *)ROW(op.out, op.kv.head_size, row * op.kv.heads * op.sharing + head);
}

INLINE void deliver(global uchar *scratch, Attention op, uint row, uint head, uint four, float4 x) {
    global const float4 *gates = (global const float4 *)(query_at(scratch, op, row, head) + op.kv.head_size);
    out_at(scratch, op, row, head)[four] = op.gated ? times_sigmoids(x, gates[four]) : x;
}

INLINE global float4 *part_at(global uchar *scratch, Attention op, uint row, uint head, uint part) {
    uint index = (row * op.kv.heads * op.sharing + head) * op.most_parts + part;
    return (global float4 *)ROW(op.parts, op.kv.head_size + 4, index);
}

// The last query fills any lanes left over, and zeros follow a head up to a whole number of loads.
INLINE void load_queries(Cursor weights, global uchar *scratch, Attention op, Work work, uint quads) {
    uint fours = round_up(op.kv.head_size, 16 * AHEAD) / 4;
    TASKS(4 * quads * fours) {
        uint lane = task % 4, dimension = task / 4 % fours * 4, index = task / 4 / fours;
        uint query = min(4 * index + lane, work.count - 1), row = query_row(work, op, query);
        Quad held = QUAD(index);
        float4 x = 0.0f;
        if (dimension < op.kv.head_size) {
            global const float *values = query_at(scratch, op, row, query_head(work, op, query));
            global const Token *token = query_token(scratch, work, op, query);
            x = four_of(&weights, head_at(values, token, op, op.q_norm, op.pairs), dimension);
            if (op.growth != 0.0f) x *= fma(op.growth, log((float)(1 + token->position / op.growth_period)), 1.0f);
        }
        local float *to = &LANE_OF(held.queries + dimension, lane);
        to[0] = x.x, to[4] = x.y, to[8] = x.z, to[12] = x.w;
        if (dimension == 0) {
            // Finite, since its first tile may lie wholly before its window.
            LANE_OF(held.highest, lane) = -MAXFLOAT;
            LANE_OF(held.total, lane) = 0.0f;
            ((local uint *)held.positions)[lane] = query_position(work, op, query);
        }
    }
}

INLINE float4 add_four(float4 sum, local const float4 *q, float4 k) {
    return fma(q[3], (float4)(k.w), fma(q[2], (float4)(k.z), fma(q[1], (float4)(k.y), fma(q[0], (float4)(k.x), sum))));
}

ROUTINE float4 slice_scores(local const float4 *q, const float4 k[4]) {
    return add_four(add_four(add_four(add_four(0.0f, q, k[0]), q + 4, k[1]), q + 8, k[2]), q + 12, k[3]);
}

// A task's two positions are half a block apart. Nothing past the position of its last query is read, nor a block
// before the window of its first.
INLINE void score(Cache *cache, Attention op, Work work, uint quads, uint start) {
    const uint apart = KV_BLOCK_TOKENS / WIDE, places = TILE / WIDE;
    TASKS(quads / WIDE * places) {
        uint first_quad = task / places * WIDE, place = task % places / apart * KV_BLOCK_TOKENS + task % apart;
        uint position = start + place, last = (*QUAD(first_quad + WIDE - 1).positions).w;
        uint earliest = first_seen(op.kv, (*QUAD(first_quad).positions).x);
        bool needed = position <= last && position + (WIDE - 1) * apart >= earliest;
        float4 sums[WIDE][WIDE];
        EACH(p, WIDE) EACH(q, WIDE) sums[p][q] = 0.0f;
#pragma unroll 1
        for (uint first = 0; needed && first < op.kv.head_size; first += 16 * AHEAD) {
            Line lines[AHEAD];
            EACH(s, AHEAD)
                lines[s] = line_at(cache, op.kv, KEYS, work.kv_head, position,
                                   min(first + 16 * s, op.kv.head_size - 16));
            EACH(s, AHEAD) EACH(p, WIDE) {
                float4 key[4];
                load_slice(lines[s], min(p * apart, last - position), key);
                EACH(q, WIDE) sums[p][q] += slice_scores(QUAD(first_quad + q).queries + first + 16 * s, key);
            }
        }
        EACH(p, WIDE) EACH(q, WIDE) {
            Quad held = QUAD(first_quad + q);
            held.scores[place + p * apart] =
                sees(op.kv, *held.positions, position + p * apart) ? sums[p][q] * op.scale : -INFINITY;
        }
    }
}

// A NaN score is passed over here, but not by its own exponential.
ROUTINE float4 highest_of(float4 highest, local const float4 *scores, uint count, uint stride) {
    for (uint i = 0; i < count; i++) highest = fmax(highest, scores[i * stride]);
    return highest;
}

// Turns a tile's scores into shares, and notes how far the earlier tiles' shares fade.
INLINE void weigh(Attention op, Work work, uint quads) {
    const uint segments = TILE / SEGMENT;
    TASKS(quads * segments) {
        Quad held = QUAD(task / segments);
        held.peaks[task % segments] = highest_of(*held.highest, held.scores + task % segments, SEGMENT, segments);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    TASKS(quads * segments) {
        Quad held = QUAD(task / segments);
        float4 highest = highest_of(-INFINITY, held.peaks, segments, 1), sum = 0.0f;
#pragma unroll 2
        for (uint i = task % segments; i < TILE; i += segments) sum += held.scores[i] = exp(held.scores[i] - highest);
        held.sums[task % segments] = sum;
        if (task % segments == 0) {
            *held.fade = exp(*held.highest - highest);
            *held.highest = highest;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    TASKS(quads) {
        Quad held = QUAD(task);
        float4 sum = 0.0f;
        EACH(i, segments) sum += held.sums[i];
        *held.total = fma(*held.total, *held.fade, sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void add_value(float4 sums[4], float4 value, float4 shares, int4 seen) {
    sums[0] = seen.x ? fma(value, shares.xxxx, sums[0]) : sums[0];
    sums[1] = seen.y ? fma(value, shares.yyyy, sums[1]) : sums[1];
    sums[2] = seen.z ? fma(value, shares.zzzz, sums[2]) : sums[2];
    sums[3] = seen.w ? fma(value, shares.wwww, sums[3]) : sums[3];
}

// Adds one block's values, in four dimensions, to each query of a task. A share of zero would not hide an unseen
// position's NaN, so the positions that only some of the queries see are taken apart.
ROUTINE void mix_block(Cache *cache, Attention op, Work work, uint first_quad, uint start, uint place,
                       uint dimension, float4 sums[4 * WIDE]) {
    uint block = start + place, first = (*QUAD(first_quad).positions).x;
    uint last = (*QUAD(first_quad + WIDE - 1).positions).w, all_see_from = first_seen(op.kv, last);
    uint at = max(block, first_seen(op.kv, first)), stop = min(block + KV_BLOCK_TOKENS, last + 1);
    if (at >= stop) return;
    Line line = line_at(cache, op.kv, VALUES, work.kv_head, block, dimension);
#pragma unroll 1
    while (at < stop) {
        if (at >= all_see_from && at + VALUES_AHEAD <= min(stop, first + 1)) {
            float4 values[VALUES_AHEAD];
            EACH(v, VALUES_AHEAD) values[v] = load_four(line, at - block + v);
            EACH(v, VALUES_AHEAD) EACH(q, WIDE)
                add_value(sums + 4 * q, values[v], QUAD(first_quad + q).scores[at - start + v], (int4)(1));
            at += VALUES_AHEAD;
        } else {
            float4 value = load_four(line, at - block);
            EACH(q, WIDE) {
                Quad held = QUAD(first_quad + q);
                add_value(sums + 4 * q, value, held.scores[at - start], sees(op.kv, *held.positions, at));
            }
            at++;
        }
    }
}

// Adds a tile to what the earlier ones left in global memory, where only this work-item has been.
ROUTINE void settle(global uchar *scratch, Attention op, Work work, uint query, uint four, float4 sum,
                    bool first_tile) {
    Quad held = QUAD(query / 4);
    uint row = query_row(work, op, query), head = query_head(work, op, query);
    global float4 *kept = IN_PARTS ? part_at(scratch, op, row, head, work.part) : out_at(scratch, op, row, head);
    float total = LANE_OF(held.total, query);
    if (!first_tile) sum = fma(kept[four], (float4)(LANE_OF(held.fade, query)), sum);
    // A context of one tile has one part, and needs no `combine`.
    if (IN_PARTS && work.part == 0 && ((local const uint *)held.positions)[query % 4] < TILE)
        deliver(scratch, op, row, head, four, sum / total);
    else
        kept[four] = sum;
    if (IN_PARTS && four == 0) kept[op.kv.head_size / 4] = (float4)(LANE_OF(held.highest, query), total, 0.0f, 0.0f);
}

INLINE void mix_values(Cache *cache, global uchar *scratch, Attention op, Work work, uint quads, uint start,
                       bool first_tile) {
    uint spread = spread_of(op.kv.head_size), together = TILE / KV_BLOCK_TOKENS / spread;
    uint fours = op.kv.head_size / 4;
    TASKS(quads / WIDE * spread * fours) {
        uint four = task % fours, block = task / fours % spread, first_quad = task / fours / spread * WIDE;
        float4 sums[4 * WIDE];
        EACH(i, 4 * WIDE) sums[i] = 0.0f;
#pragma unroll 1
        for (uint b = block; b < block + together; b++)
            mix_block(cache, op, work, first_quad, start, b * KV_BLOCK_TOKENS, 4 * four, sums);
        EACH(i, 4 * WIDE) {
            if (IN_PARTS) QUAD(first_quad).mixed[(block * 4 + i) * fours + four] = sums[i];
            else if (4 * first_quad + i < work.count)
                settle(scratch, op, work, 4 * first_quad + i, four, sums[i], first_tile);
        }
    }
    if (IN_PARTS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        TASKS(work.count * fours) {
            uint query = task / fours, four = task % fours;
            float4 sum = 0.0f;
            for (uint block = 0; block < spread; block++)
                sum += QUAD(query / 4).mixed[(block * 4 + query % 4) * fours + four];
            settle(scratch, op, work, query, four, sum, first_tile);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

// Its first barrier is also what makes KV that the work-group has just stored visible to all of it.
INLINE void attend(Cursor weights, global uchar *scratch, Attention op, Work work) {
    uint quads = round_up(divide_up(work.count, 4), WIDE);
    uint context = work.count ? query_position(work, op, work.count - 1) + 1 : 0;
    uint parts = IN_PARTS ? op.most_parts : 1, tile = first_seen(op.kv, query_position(work, op, 0)) / TILE;
    uint first = (tile + (work.part + parts - tile % parts) % parts) * TILE;
    load_queries(weights, scratch, op, work, quads);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    Cache cache = cache_of(weights, scratch, op.kv, TOKEN(work.first_token));
    for (uint start = first; start < context; start += parts * TILE) {
        score(&cache, op, work, quads, start);
        barrier(CLK_LOCAL_MEM_FENCE);
        weigh(op, work, quads);
        mix_values(&cache, scratch, op, work, quads, start, start == first);
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    uint fours = op.kv.head_size / 4;
    TASKS(IN_PARTS ? 0 : work.count * fours) {
        uint query = task / fours, row = query_row(work, op, query), head = query_head(work, op, query);
        float4 sum = out_at(scratch, op, row, head)[task % fours];
        deliver(scratch, op, row, head, task % fours, sum / LANE_OF(QUAD(query / 4).total, query));
    }
}

// Where rows are outputs, each is a run of its own.
INLINE Work work_of(global uchar *scratch, Attention op, uint run, local float4 *room) {
    uint token = op.per_output ? TOKEN(run)->output_row : TOKEN(run)->run_row;
    return (Work){get_group_id(0) % op.kv.heads, op.per_output ? run : token, TOKEN(token)->position,
                  op.per_output ? 1 : TOKEN(run)->run_tokens, 0, 0, 0, token, room};
}
