// One routine a tensor type: `unpack` gives the weights that meet one group of activations.
// The host defines TYPE_<name>, BLOCK_BYTES, BLOCK_COLUMNS and GROUP_COLUMNS.

#define PIECES (BLOCK_BYTES / 16)
#define EXTRAS (BLOCK_BYTES % 16 / 2)
#define GROUPS_PER_BLOCK (BLOCK_COLUMNS / GROUP_COLUMNS)

// One row of a tile, as place.cl lays it out.
typedef struct {
    Cursor piece_cursor, extra_cursor;
    ulong pieces, extras;
} Row;

INLINE global const uchar *piece_at(Row *row, uint block, uint index) {
    return locate(&row->piece_cursor, row->pieces + (block * PIECES + index) * (TILE_ROWS * 16));
}

INLINE global const uchar *extra_at(Row *row, uint block, uint index) {
    return locate(&row->extra_cursor, row->extras + (block * EXTRAS + index) * (TILE_ROWS * 2));
}

// These read the `row` and `block` of the routine they stand in.
#define PIECE(index) (*(global const uint4 *)piece_at(row, block, index))
#define EXTRA(index) ((uint)*(global const ushort *)extra_at(row, block, index))
#define EXTRA_HALF(index) vload_half(0, (global const half *)extra_at(row, block, index))

#if defined(TYPE_F32) || defined(TYPE_F16) || defined(TYPE_BF16)
#define FLOAT_WEIGHTS
typedef float16 Weights;
#else
// weight = (code - ZERO_CODE) * scale - minimum, with a signed byte a code, in runs of 16.
#define RUNS (GROUP_COLUMNS / 16)
typedef struct {
    uint4 codes[RUNS];
    float scale, minimum;
} Weights;
#endif

// The low `bits` of each byte, after a shift.
INLINE uint4 field(uint4 bytes, uint shift, uint bits) {
    return bytes >> shift & 0x01010101u * ((1u << bits) - 1);
}

// Where codes don't come out in column order, the activations are stored to suit: a type defines
// COLUMN_OF(group, run, byte), the column within its block that a code belongs to.

#if defined(TYPE_F32)
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    *w = as_float16((uint16)(PIECE(0), PIECE(1), PIECE(2), PIECE(3)));
}

#elif defined(TYPE_F16)
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    float8 low = vload_half8(0, (global const half *)piece_at(row, block, 0));
    *w = (float16)(low, vload_half8(0, (global const half *)piece_at(row, block, 1)));
}

#elif defined(TYPE_BF16)
// The upper halves of floats.
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    *w = as_float16(convert_uint16(as_ushort16((uint8)(PIECE(0), PIECE(1)))) << 16);
}

#elif defined(TYPE_Q8_0)
// A half scale, then 32 signed bytes.
#define ZERO_CODE 0
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    w->codes[0] = PIECE(0);
    w->codes[1] = PIECE(1);
    w->scale = EXTRA_HALF(0);
}

#elif defined(TYPE_Q4_0)
// A half scale, then 16 bytes: columns 0-15 in the low nibbles, 16-31 in the high ones.
#define ZERO_CODE 8
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    uint4 nibbles = PIECE(0);
    w->codes[0] = field(nibbles, 0, 4);
    w->codes[1] = field(nibbles, 4, 4);
    w->scale = EXTRA_HALF(0);
}

#elif defined(TYPE_Q5_0)
// As Q4_0, with 32 fifth bits after the scale.
#define ZERO_CODE 16
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    uint4 nibbles = PIECE(0);
#pragma unroll
    for (uint run = 0; run < RUNS; run++) {
        // The multiplication sends bit i of a nibble to byte i.
        uint4 fifth = ((uint4)(EXTRA(1 + run)) >> (uint4)(0, 4, 8, 12) & 15u) * 0x00204081u;
        w->codes[run] = field(nibbles, 4 * run, 4) | field(fifth, 0, 1) << 4;
    }
    w->scale = EXTRA_HALF(0);
}

#elif defined(TYPE_Q4_K) || defined(TYPE_Q5_K)
// Two halves, and 12 bytes with a 6-bit multiple of each for each of 8 groups: its scale and minimum.
// Q5_K then has 32 bytes with group g's fifth bits in bit g. Last, 32 bytes of nibbles for each two groups.
#define ZERO_CODE 0
#define HAS_MINIMUM
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    float2 units = vload_half2(0, (global const half *)piece_at(row, block, 0));
    uint4 header = PIECE(0) >> 8 * (group % 4);
    uint2 multiples = group < 4 ? header.yz & 63u
                                : ((uint2)(header.w, header.w >> 4) & 15u) | (header.yz >> 2 & 48u);
    w->scale = units.x * multiples.x;
    w->minimum = units.y * multiples.y;
#pragma unroll
    for (uint run = 0; run < RUNS; run++) {
        w->codes[run] = field(PIECE(PIECES - 8 + group / 2 * 2 + run), 4 * (group % 2), 4);
#ifdef TYPE_Q5_K
        w->codes[run] |= field(PIECE(1 + run), group, 1) << 4;
#endif
    }
}

#elif defined(TYPE_Q6_K)
// 128 bytes of low nibbles and 64 of upper bit pairs, each in two halves of 128 columns; then a
// signed byte for each of 16 groups, which multiplies the half scale at the end.
#define ZERO_CODE 32
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    uint side = group / 8, i = group % 8;
    uint4 low = field(PIECE(4 * side + i % 4), 4 * (i / 4), 4);
    w->codes[0] = low | field(PIECE(8 + 2 * side + i % 2), 2 * (i / 2), 2) << 4;
    w->scale = EXTRA_HALF(0) * (char)piece_at(row, block, 12)[group];
}

#elif defined(TYPE_TQ2_0) || defined(TYPE_I2_S)
// A byte holds four 2-bit codes, 32 columns apart. TQ2_0 has the first in its low bits, and ends in
// a half scale. I2_S has the first in its high bits, and one scale for the whole matrix.
#define ZERO_CODE 1
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
#pragma unroll
    for (uint run = 0; run < RUNS; run++) {
        uint shift = group % 2 * 4 + run / 2 * 2;
#ifdef TYPE_I2_S
        shift = 6 - shift;
#endif
        w->codes[run] = field(PIECE(group / 2 * 2 + run % 2), shift, 2);
    }
#ifdef TYPE_TQ2_0
    w->scale = EXTRA_HALF(0);
#else
    w->scale = 1.0f;
#endif
}

#elif defined(TYPE_Q2_0) || defined(TYPE_PQ2_0)
// A half scale, then bytes that each hold four adjacent 2-bit codes.
#define ZERO_CODE 1
#define COLUMN_OF(group, run, byte) (64 * (group) + 4 * (byte) + (run))
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    uint4 bytes = PIECE(group);
#pragma unroll
    for (uint run = 0; run < RUNS; run++) w->codes[run] = field(bytes, 2 * run, 2);
    w->scale = EXTRA_HALF(0);
}

#elif defined(TYPE_Q1_0)
// A half scale, then 128 bits, set for +scale and clear for -scale.
#define ZERO_CODE 1
#define COLUMN_OF(group, run, byte) (64 * (group) + 8 * ((byte) % 8) + 2 * (run) + (byte) / 8)
INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    uint2 bits = ((global const uint2 *)piece_at(row, block, 0))[group];
#pragma unroll
    for (uint run = 0; run < RUNS; run++) w->codes[run] = field((uint4)(bits, bits >> 1), 2 * run, 1) << 1;
    w->scale = EXTRA_HALF(0);
}

#elif defined(TYPE_TQ1_0)
// A byte is a fraction with five base-3 digits. 32 bytes hold columns 0-159, a digit's worth at a
// time, 16 bytes hold 160-239, and 4 bytes of four digits the rest. A half scale ends the block.
// Groups 0-2 are the first four digits of a piece; group 3 is the fifth digits and the last 4 bytes.
#define ZERO_CODE 1
#define COLUMN_OF(group, run, byte)                                                   \
    ((byte) + ((group) < 2 ? 16 * (group) + 32 * (run) : (group) == 2 ? 160 + 16 * (run) \
                                                       : ((run) < 2 ? 128 : 192) + 16 * (run)))

// Multiplying by a power of 3 brings a digit to the front. Alternate bytes get 16 bits to work in.
INLINE uint4 base_3_digits(uint4 bytes, uint4 power) {
    uint4 even = ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3u;
    uint4 odd = ((bytes >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu) * 3u;
    return (even >> 8 & 0x00030003u) | (odd & 0x03000300u);
}

INLINE void unpack(Row *row, uint block, uint group, Weights *w) {
    if (group < 3) {
        uint4 bytes = PIECE(group);
#pragma unroll
        for (uint run = 0, power = 1; run < 4; run++, power *= 3) w->codes[run] = base_3_digits(bytes, (uint4)(power));
    } else {
#pragma unroll
        for (uint run = 0; run < 3; run++) w->codes[run] = base_3_digits(PIECE(run), (uint4)(81));
        uint low = EXTRA(0);
        w->codes[3] = base_3_digits((uint4)(low | EXTRA(1) << 16), (uint4)(1, 3, 9, 27));
    }
    w->scale = EXTRA_HALF(2);
}
#endif

#ifndef COLUMN_OF
#define COLUMN_OF(group, run, byte) (GROUP_COLUMNS * (group) + 16 * (run) + (byte))
#endif
