// The input of a Linear op, brought into local memory a chunk of CHUNK_COLUMNS at a time: gated, weighted by
// its norm, and quantized. The norm's factor is left for the products, so that the row is read only once.

#define CHUNK_GROUPS (CHUNK_COLUMNS / GROUP_COLUMNS)
#define GROUP_RUNS (GROUP_COLUMNS / 16)

typedef struct __attribute__((aligned(8))) {
    float scale;
    int sum;  // of the codes
} Summary;

// One token's chunk, in the order of `unpack`, with zeros up to a whole SPAN.
typedef struct {
    uint4 words[CHUNK_GROUPS * GROUP_WORDS];
    Summary summaries[CHUNK_GROUPS];
    float squares[CHUNK_GROUPS];
} Staged;

// The tokens that a work-group takes, each with a row that it reads and a row that it writes.
#ifdef EXPERTS
// Those that chose one expert, as pairs; see routing.cl.
typedef struct {
    local const uint *pairs;
    uint count, pairs_a_source_row;
} Tokens;

INLINE uint out_row(Tokens tokens, uint index) { return tokens.pairs[index]; }
INLINE uint source_row(Tokens tokens, uint index) { return tokens.pairs[index] / tokens.pairs_a_source_row; }
#else
typedef struct {
    uint first, count;
} Tokens;

INLINE uint out_row(Tokens tokens, uint index) { return tokens.first + index; }
INLINE uint source_row(Tokens tokens, uint index) { return tokens.first + index; }
#endif

// Returns the sum of its squares before the norm's weights.
ROUTINE float source_run(Cursor *cursor, global uchar *scratch, Source source, uint row, uint column, float4 x[4]) {
    float4 weights[4], squares = 0.0f;
    EACH(i, 4) weights[i] = 1.0f;
    if (source.norm.weight != ABSENT) {
        global const float4 *from = (global const float4 *)locate(cursor, source.norm.weight + 4 * column);
        EACH(i, 4) weights[i] = from[i];
    }
    EACH(i, 4) x[i] = value_quarter(scratch, source, row, column + 4 * i);
    // The run is rotated through one copy of the activation's code, which `decode` seldom needs.
#pragma unroll 1
    for (uint i = 0; source.gate != ABSENT && i < 4; i++) {
        float4 gated = x[0] * gate_quarter(scratch, source, row, column + 4 * i);
        x[0] = x[1], x[1] = x[2], x[2] = x[3], x[3] = gated;
    }
    EACH(i, 4) {
        squares = fma(x[i], x[i], squares);
        x[i] *= weights[i];
    }
    return sum_of_4(squares);
}

// Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits.
ROUTINE uint4 quantized(const float4 x[4], float factor) {
    uint4 b[4];
    EACH(i, 4) b[i] = as_uint4(x[QUARTER_AT(i)] * factor + 12582912.0f) & 255u;
#ifndef INTERLEAVED
    uint4 a[4] = {b[0], b[1], b[2], b[3]};
#define ACROSS(lane) (uint4)(a[0].lane, a[1].lane, a[2].lane, a[3].lane)
    b[0] = ACROSS(x), b[1] = ACROSS(y), b[2] = ACROSS(z), b[3] = ACROSS(w);
#endif
    return b[0] | b[1] << 8 | b[2] << 16 | b[3] << 24;
}

// A work-item takes a run of 16 columns, and a group's work-items meet in `exchange`, which has three words for
// each. Token t's squares are added to `squares[t]`, which may be read after the caller's next barrier.
INLINE void stage(Cursor cursor, global uchar *scratch, Source source, Tokens tokens, uint first_column,
                  local Staged *staged, local float *squares, local float *exchange) {
    uint item = get_local_id(0), leader = item - item % GROUP_RUNS;
    uint runs = round_up(min(source.columns - first_column, (uint)CHUNK_COLUMNS), SPAN) / 16;
    local float *largests = exchange, *run_squares = exchange + GROUP_SIZE, *sums = exchange + 2 * GROUP_SIZE;
    for (uint first = 0; first < tokens.count * runs; first += GROUP_SIZE) {
        uint token = (first + item) / runs, run = (first + item) % runs;
        uint column = first_column + run / 16 * SPAN + (uint)(RUN_ORDER >> 4 * (run % 16) & 15) * 16;
        bool active = token < tokens.count;
        float4 x[4];
        EACH(i, 4) x[i] = 0.0f;
        float square = 0.0f;
        if (active && column < source.columns)
            square = source_run(&cursor, scratch, source, source_row(tokens, token), column, x);
        run_squares[item] = square;
        largests[item] = as_float(max(max(largest_of_4(x[0]), largest_of_4(x[1])),
                                      max(largest_of_4(x[2]), largest_of_4(x[3]))));
        barrier(CLK_LOCAL_MEM_FENCE);

        uint most = 0;
        if (active) {
            square = 0.0f;
            EACH(i, GROUP_RUNS) {
                most = max(most, as_uint(largests[leader + i]));
                square += run_squares[leader + i];
            }
            if (item == leader) staged[token].squares[run / GROUP_RUNS] = square;
#ifdef FLOAT_WEIGHTS
            EACH(i, 4) staged[token].words[4 * run + i] = as_uint4(x[i]);
#else
            uint4 codes = quantized(x, most ? 127.0f / as_float(most) : 0.0f);
            staged[token].words[run] = codes;
            sums[item] = add_dot16(0, codes, (uint4)(0x01010101u));
#endif
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#ifndef FLOAT_WEIGHTS
        if (active && item == leader) {
            float sum = 0.0f;
            EACH(i, GROUP_RUNS) sum += sums[leader + i];
            staged[token].summaries[run / GROUP_RUNS] = (Summary){as_float(most) / 127.0f, (int)sum};
        }
#endif
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // The last work-items, since they are the likeliest to have nothing else to do.
    uint token = GROUP_SIZE - 1 - item;
    if (token < tokens.count && source.norm.weight != ABSENT) {
        float4 sum = 0.0f;
        for (uint i = 0; i < runs / GROUP_RUNS / 4; i++) sum += ((local const float4 *)staged[token].squares)[i];
        squares[token] = (first_column ? squares[token] : 0.0f) + sum_of_4(sum);
    }
}

INLINE float norm_factor(Source source, local const float *squares) {
    return source.norm.weight == ABSENT ? 1.0f : inverse_rms(*squares, source.columns, source.norm);
}
