// What `decode` and `prefill` share: a group's product, and the matrices of a launch.

#define ITEM_LANES (GROUP_SIZE / TILE_ROWS)  // work-items for each row of a tile

#ifdef FLOAT_WEIGHTS
typedef float Sum;

INLINE Sum start_group(local const Summary *summary) { return 0.0f; }

INLINE Sum add_word(Sum sum, uint4 weights, uint4 inputs) {
    float4 a = as_float4(weights), b = as_float4(inputs);
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

INLINE float add_group(float total, Sum sum, float scale, float minimum, local const Summary *summary) {
    return total + sum;
}
#else
typedef int Sum;

// Codes are multiplied as they are stored, so the sum starts by taking their offset away.
INLINE Sum start_group(local const Summary *summary) { return -ZERO_CODE * summary->sum; }

INLINE Sum add_word(Sum sum, uint4 weights, uint4 inputs) { return add_dot16(sum, weights, inputs); }

INLINE float add_group(float total, Sum sum, float scale, float minimum, local const Summary *summary) {
    float product = scale * sum;
#ifdef HAS_MINIMUM
    product = fma(-minimum, (float)summary->sum, product);
#endif
    return fma(product, summary->scale, total);
}
#endif

// A launch has up to three. Its work is numbered through all of them, in jobs of one tile or more.
typedef struct {
    ulong matrix, scale, bias, out;
    ulong carry;  // where `decode` keeps a sum from one chunk to the next
    uint rows, out_width, first_job, accumulate;
} Projection;

// Field by field, since choosing a whole struct makes compilers copy all three to memory.
INLINE Projection projection_at(uint index, Projection a, Projection b, Projection c) {
#define CHOSEN(field) (index == 0 ? a.field : index == 1 ? b.field : c.field)
    return (Projection){CHOSEN(matrix), CHOSEN(scale),     CHOSEN(bias),      CHOSEN(out),       CHOSEN(carry),
                        CHOSEN(rows),   CHOSEN(out_width), CHOSEN(first_job), CHOSEN(accumulate)};
}

INLINE Row row_of(const Reader *reader, ulong matrix, uint row) {
    uint slot = row % TILE_ROWS;
    return (Row){matrix + (ulong)(row - slot) * (reader->blocks * BLOCK_BYTES), slot};
}

// A row's scale and bias.
ROUTINE float2 affine_of(Cursor cursor, Projection p, uint row) {
    return (float2)(p.scale == ABSENT ? 1.0f : vector_element(&cursor, p.scale, 0),
                    p.bias == ABSENT ? 0.0f : vector_element(&cursor, p.bias, row));
}

INLINE void deliver(global uchar *scratch, Projection p, uint token, uint row, float result) {
    global float *out = ROW(p.out, p.out_width, token) + row;
    *out = p.accumulate ? *out + result : result;
}
