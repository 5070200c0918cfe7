// A Linear op for one tensor type: `prepare` computes its source, then `decode` and `prefill` multiply.

// Where `prepare` leaves the source. A row holds the groups in the order of `unpack`: floats padded
// with zeros, or else int8, with a Summary of each group kept apart.
typedef struct {
    ulong values, summaries;
    uint columns, groups;
} Input;

typedef struct __attribute__((aligned(8))) {
    float scale;
    int sum;
} Summary;

typedef struct {
    ulong value, gate;
    Norm norm;
    uint activation, unused;
} Source;

INLINE float gated(global const uchar *scratch, Source source, ulong index) {
    float value = ((global const float *)(scratch + source.value))[index];
    if (source.gate == ABSENT) return value;
    float gate = ((global const float *)(scratch + source.gate))[index];
    if (source.activation == ACTIVATION_SILU) return gate / (1.0f + exp(-gate)) * value;
    return (gate < 0.0f ? 0.0f : gate * gate) * value;  // fmax would drop a NaN
}

// Four values a work-item; the second dimension is the row. Each work-group sums the row's squares
// for itself, which costs less than another launch.
GROUP_KERNEL void prepare(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Source source, Input input) {
    local float shared[GROUP_SIZE];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint item = get_local_id(0), row = get_global_id(1);
    ulong row_start = (ulong)row * input.columns;
    bool normed = source.norm.weight != ABSENT;

    float squares = 0.0f;
    for (uint column = item; normed && column < input.columns; column += GROUP_SIZE) {
        float value = gated(scratch, source, row_start + column);
        squares += value * value;
    }
    float factor = inverse_rms(squares, input.columns, source.norm, shared);

    const uint items_per_group = GROUP_COLUMNS / 4;
    uint group = get_global_id(0) / items_per_group, quad = item % items_per_group;
    float values[4];
#pragma unroll
    for (uint i = 0; i < 4; i++) {
        uint column = group / GROUPS_PER_BLOCK * BLOCK_COLUMNS +
                      COLUMN_OF(group % GROUPS_PER_BLOCK, quad / 4, quad % 4 * 4 + i);
        values[i] = 0.0f;
        if (column < input.columns) {
            values[i] = gated(scratch, source, row_start + column);
            if (normed) values[i] = values[i] * factor * vector_element(&cursor, source.norm.weight, column);
        }
    }
    float4 x = (float4)(values[0], values[1], values[2], values[3]);
    ulong stored_group = (ulong)row * input.groups + group;

#ifdef FLOAT_WEIGHTS
    if (group < input.groups) ((global float4 *)(scratch + input.values))[stored_group * items_per_group + quad] = x;
#else
    // Magnitudes are compared by their bits, under which a NaN is the largest and so reaches the scale.
    local uint largest_bits[GROUP_SIZE];
    local int sums[GROUP_SIZE];
    uint4 bits = as_uint4(x) & 0x7fffffffu;
    largest_bits[item] = max(max(bits.x, bits.y), max(bits.z, bits.w));
    barrier(CLK_LOCAL_MEM_FENCE);
    uint most = 0;
    for (uint i = 0; i < items_per_group; i++) most = max(most, largest_bits[item - quad + i]);
    float largest = as_float(most);
    int4 codes = convert_int4(clamp(rint(x * (largest > 0.0f ? 127.0f / largest : 0.0f)), -127.0f, 127.0f));
    sums[item] = codes.x + codes.y + codes.z + codes.w;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (group >= input.groups) return;
    ((global char4 *)(scratch + input.values))[stored_group * items_per_group + quad] = convert_char4(codes);
    if (quad == 0) {
        Summary summary = {largest / 127.0f, 0};
        for (uint i = 0; i < items_per_group; i++) summary.sum += sums[item + i];
        ((global Summary *)(scratch + input.summaries))[stored_group] = summary;
    }
#endif
}

INLINE float group_product(const Weights *w, global const uchar *scratch, Input input, ulong stored_group) {
#ifdef FLOAT_WEIGHTS
    float16 products = *w * ((global const float16 *)(scratch + input.values))[stored_group];
    float8 eight = products.lo + products.hi;
    float4 four = eight.lo + eight.hi;
    return (four.x + four.z) + (four.y + four.w);
#else
    Summary summary = ((global const Summary *)(scratch + input.summaries))[stored_group];
    int raw = dot_runs(w->codes, (global const uint4 *)(scratch + input.values) + stored_group * RUNS, RUNS);
    float product = w->scale * (raw - ZERO_CODE * summary.sum);
#ifdef HAS_MINIMUM
    product -= w->minimum * summary.sum;
#endif
    return product * summary.scale;
#endif
}

typedef struct {
    ulong matrix, scale, bias, out;
    uint rows, out_width;
    uint first_tile;  // within the launch, which covers up to three projections
    uint accumulate;
} Projection;

#define LANES (GROUP_SIZE / TILE_ROWS)

#define MULTIPLY_PARAMETERS \
    ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Input input, Projection a, Projection b, Projection c

// A work-group takes one tile and `count` tokens, at most `capacity`. LANES work-items share each
// row, taking its groups in turn, and their sums are added in order.
INLINE void multiply(Cursor cursor, global uchar *scratch, Input input, Projection a, Projection b, Projection c,
                     uint first_token, uint count, const uint capacity, local float *partial) {
    uint item = get_local_id(0), slot = item % TILE_ROWS, lane = item / TILE_ROWS;
    Projection p = a;
    if (get_group_id(0) >= b.first_tile) p = b;
    if (get_group_id(0) >= c.first_tile) p = c;
    uint first_row = (get_group_id(0) - p.first_tile) * TILE_ROWS, matrix_row = first_row + slot;
    uint blocks = input.groups / GROUPS_PER_BLOCK;
    ulong tile = p.matrix + (ulong)first_row * blocks * BLOCK_BYTES;
    Row row = {cursor, cursor, tile + slot * 16, tile + blocks * (PIECES * TILE_ROWS * 16) + slot * 2};

    float sums[PREFILL_TOKENS] = {0};
    for (uint group = lane; matrix_row < p.rows && group < input.groups; group += LANES) {
        Weights w;
        unpack(&row, group / GROUPS_PER_BLOCK, group % GROUPS_PER_BLOCK, &w);
#pragma unroll
        for (uint t = 0; t < capacity; t++) {
            if (t < count)
                sums[t] += group_product(&w, scratch, input, (ulong)(first_token + t) * input.groups + group);
        }
    }
#pragma unroll
    for (uint t = 0; t < capacity; t++) partial[t * GROUP_SIZE + item] = sums[t];
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint t = lane; matrix_row < p.rows && t < count; t += LANES) {
        float sum = 0.0f;
        for (uint i = 0; i < LANES; i++) sum += partial[t * GROUP_SIZE + i * TILE_ROWS + slot];
        if (p.scale != ABSENT) sum *= vector_element(&cursor, p.scale, 0);
        if (p.bias != ABSENT) sum += vector_element(&cursor, p.bias, matrix_row);
        global float *out = ROW(p.out, p.out_width, first_token + t) + matrix_row;
        *out = p.accumulate ? *out + sum : sum;
    }
}

// For generated tokens, which come first in a step, and for the rows of a per-output buffer.
GROUP_KERNEL void decode(MULTIPLY_PARAMETERS) {
    local float partial[GROUP_SIZE];
    Cursor cursor = CURSOR(TABLE(weight_table));
    multiply(cursor, scratch, input, a, b, c, get_global_id(1), 1, 1, partial);
}

// For prompt tokens: several share each unpacked group.
GROUP_KERNEL void prefill(MULTIPLY_PARAMETERS) {
    local float partial[PREFILL_TOKENS * GROUP_SIZE];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint first = STEP->generated + get_global_id(1) * PREFILL_TOKENS;
    multiply(cursor, scratch, input, a, b, c, first, min(STEP->tokens - first, (uint)PREFILL_TOKENS), PREFILL_TOKENS,
             partial);
}
