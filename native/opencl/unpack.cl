// Two routines a tensor type. `fetch` loads a strip, which is what a work-item takes of a row at a time, and
// looks at none of it, so that the loads stay in flight. `unpack` gives the weights that meet one of the
// strip's groups of activations. The host defines TYPE_<name>, BLOCK_BYTES, BLOCK_COLUMNS and GROUP_COLUMNS.

#define PIECES (BLOCK_BYTES / 16)
#define EXTRAS (BLOCK_BYTES % 16 / 2)
#define STRIP_COLUMNS (STRIP_GROUPS * GROUP_COLUMNS)

// Pieces and extras lie in different pages, so each has a cursor.
typedef struct {
    Cursor pieces, extras;
    uint blocks;  // in a row
} Reader;

// One row of a tile, as place.cl lays it out.
typedef struct {
    ulong tile;
    uint slot;
} Row;

INLINE global const uchar *piece_at(Reader *reader, Row row, uint block, uint index) {
    return locate(&reader->pieces, row.tile + ((block * PIECES + index) * TILE_ROWS + row.slot) * 16);
}

INLINE global const uchar *extra_at(Reader *reader, Row row, uint block, uint index) {
    uint pieces_bytes = reader->blocks * PIECES * TILE_ROWS * 16;
    return locate(&reader->extras, row.tile + (pieces_bytes + ((block * EXTRAS + index) * TILE_ROWS + row.slot) * 2));
}

// These read the `reader` and `row` of the routine they stand in.
#define PIECE(block, index) (*(global const uint4 *)piece_at(reader, row, block, index))
#define EXTRA(block, index) (*(global const ushort *)extra_at(reader, row, block, index))

// A word is 16 bytes: four floats, or a run of 16 codes.
#if defined(TYPE_F32) || defined(TYPE_F16) || defined(TYPE_BF16)
#define FLOAT_WEIGHTS
#define GROUP_WORDS (GROUP_COLUMNS / 4)
#else
#define GROUP_WORDS (GROUP_COLUMNS / 16)
#endif

// Floats, or else weight = (code - ZERO_CODE) * scale - minimum, with a signed byte a code.
typedef struct {
    uint4 words[GROUP_WORDS];
    float scale, minimum;
} Weights;

// No type fills all of it, and what is left takes no registers.
typedef struct {
    uint4 pieces[5];
    uint extras[8];
} Strip;

// The low `bits` of each byte, after a shift.
INLINE uint4 field(uint4 bytes, uint4 shift, uint bits) { return bytes >> shift & 0x01010101u * ((1u << bits) - 1); }
#define FIELD(bytes, shift, bits) field(bytes, (uint4)(shift), bits)

// Where codes don't come out in column order, the activations are stored to suit. RUN_ORDER has a hex digit,
// lowest first, for each run of 16 in 256 columns. Within a run, QUARTER_AT orders its four quarters, and
// INTERLEAVED takes a column of each in turn.

// What the nibbles of IQ4_NL and IQ4_XS stand for. Each bit chooses between two halves of the table, in all
// the bytes at once: an index would send the table to memory.
INLINE uint4 nonlinear_codes(uint4 nibbles) {
    const uchar values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    uint4 left[16];
    EACH(i, 16) left[i] = values[i] * 0x01010101u;
    EACH(bit, 4) {
        uint4 set = FIELD(nibbles, bit, 1) * 255u;
        EACH(i, 8) if (i < 8 >> bit) left[i] = bitselect(left[2 * i], left[2 * i + 1], set);
    }
    return left[0];
}

#if defined(TYPE_F32)
#define STRIP_GROUPS 1
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    EACH(i, 4) w->words[i] = s->pieces[i];
}

#elif defined(TYPE_F16) || defined(TYPE_BF16)
#define STRIP_GROUPS 1
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    EACH(i, 4) {
        uint2 pairs = i % 2 ? s->pieces[i / 2].hi : s->pieces[i / 2].lo;
#ifdef TYPE_F16
        w->words[i] = as_uint4(from_4_halves(pairs));
#else
        w->words[i] = as_uint4(from_4_bfloats(pairs));
#endif
    }
}

#elif defined(TYPE_Q8_0)
// A half scale, then 32 signed bytes.
#define ZERO_CODE 0
#define STRIP_GROUPS 1
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    w->words[0] = s->pieces[0];
    w->words[1] = s->pieces[1];
    w->scale = from_half(s->extras[0]);
}

#elif defined(TYPE_Q4_0) || defined(TYPE_Q4_1) || defined(TYPE_Q5_0) || defined(TYPE_Q5_1) || defined(TYPE_IQ4_NL)
// A half scale; in Q4_1 and Q5_1, a half to add; in Q5_0 and Q5_1, 32 fifth bits; then 16 bytes, with columns
// 0-15 in the low nibbles and 16-31 in the high ones.
#define FIFTH_BITS (EXTRAS > 2)
#if defined(TYPE_Q4_0) || defined(TYPE_Q5_0)
#define ZERO_CODE (8 << FIFTH_BITS)
#else
#define ZERO_CODE 0
#endif
#if defined(TYPE_Q4_1) || defined(TYPE_Q5_1)
#define HAS_MINIMUM
#endif
#define STRIP_GROUPS 2
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    const uint *extras = s->extras + EXTRAS * group;
    EACH(run, 2) {
        w->words[run] = FIELD(s->pieces[group], 4 * run, 4);
#if FIFTH_BITS
        // The multiplication sends bit i of a nibble to byte i.
        uint4 fifth = ((uint4)(extras[EXTRAS - 2 + run]) >> (uint4)(0, 4, 8, 12) & 15u) * 0x00204081u;
        w->words[run] |= FIELD(fifth, 0, 1) << 4;
#elif defined(TYPE_IQ4_NL)
        w->words[run] = nonlinear_codes(w->words[run]);
#endif
    }
    w->scale = from_half(extras[0]);
#ifdef HAS_MINIMUM
    w->minimum = -from_half(extras[1]);
#endif
}

#elif defined(TYPE_IQ4_XS)
// A half scale, and for each of 8 groups a 6-bit multiple of it: 2 bytes of top bit pairs, 4 of nibbles. Then
// each group as in IQ4_NL.
#define ZERO_CODE 0
#define STRIP_GROUPS 2
#define OWN_FETCH
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    EACH(i, 2) s->pieces[i] = PIECE(strip / 4, strip % 4 * 2 + i);
    EACH(i, 3) s->extras[i] = EXTRA(strip / 4, i < 2 ? i : 2 + strip / 2 % 2);
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    uint in_block = strip % 4 * 2 + group;
    int multiple = (s->extras[2] >> in_block % 4 * 4 & 15) | (s->extras[1] >> 2 * in_block & 3) << 4;
    EACH(run, 2) w->words[run] = nonlinear_codes(FIELD(s->pieces[group], 4 * run, 4));
    w->scale = from_half(s->extras[0]) * (multiple - 32);
}

#elif defined(TYPE_Q4_K) || defined(TYPE_Q5_K)
// Two halves, and 12 bytes with a 6-bit multiple of each for each of 8 groups: its scale and minimum.
// Q5_K then has 32 bytes with group g's fifth bits in bit g. Last, 32 bytes of nibbles for each two groups.
#define ZERO_CODE 0
#define HAS_MINIMUM
#define STRIP_GROUPS 2
#define OWN_FETCH
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    EACH(i, 2) s->pieces[i] = PIECE(strip / 4, PIECES - 8 + strip % 4 * 2 + i);
    EACH(i, PIECES - 8) s->pieces[2 + i] = PIECE(strip / 4, i);
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    uint in_block = strip % 4 * 2 + group;
    uint4 header = s->pieces[2] >> 8 * (in_block % 4);
    uint2 multiples = in_block < 4 ? header.yz & 63u
                                   : ((uint2)(header.w, header.w >> 4) & 15u) | (header.yz >> 2 & 48u);
    w->scale = from_half(s->pieces[2].x) * multiples.x;
    w->minimum = from_half(s->pieces[2].x >> 16) * multiples.y;
    EACH(run, 2) {
        w->words[run] = FIELD(s->pieces[run], 4 * group, 4);
#ifdef TYPE_Q5_K
        w->words[run] |= FIELD(s->pieces[3 + run], in_block, 1) << 4;
#endif
    }
}

#elif defined(TYPE_Q2_K) || defined(TYPE_Q3_K) || defined(TYPE_Q6_K)
// A block is two sides of 128 columns, and a byte holds bits of columns that lie 32 apart. So a strip is the
// even groups of a side, or the odd ones.
#define STRIP_GROUPS 4
#define RUN_ORDER 0xfdb9eca875316420ul
#define OWN_FETCH
#define SIDE (strip / 2 % 2)
#define ODD (strip % 2)

// Of a piece that has a byte for each group of the block.
INLINE void fetch_group_bytes(Reader *reader, Row row, uint strip, uint piece, Strip *s) {
    uint2 bytes = ((global const uint2 *)piece_at(reader, row, strip / 4, piece))[SIDE];
    s->extras[6] = bytes.x;
    s->extras[7] = bytes.y;
}
#define GROUP_BYTE (s->extras[6 + group / 2] >> (16 * (group % 2) + 8 * ODD) & 255)

#if defined(TYPE_Q2_K)
// A byte for each group, whose nibbles multiply the scale and the minimum; 2-bit codes; those two halves.
#define ZERO_CODE 0
#define HAS_MINIMUM
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    fetch_group_bytes(reader, row, strip, 0, s);
    s->pieces[0] = PIECE(strip / 4, 1 + strip % 4);
    EACH(i, 2) s->extras[i] = EXTRA(strip / 4, i);
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    w->words[0] = FIELD(s->pieces[0], 2 * group, 2);
    w->scale = from_half(s->extras[0]) * (GROUP_BYTE & 15);
    w->minimum = from_half(s->extras[1]) * (GROUP_BYTE >> 4);
}

#elif defined(TYPE_Q3_K)
// 32 bytes of third bits; 2-bit codes; a 6-bit multiple for each group, as 8 bytes of nibbles and 4 of top bit
// pairs; the half scale.
#define ZERO_CODE 4
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    s->pieces[0] = PIECE(strip / 4, ODD);
    s->pieces[1] = PIECE(strip / 4, 2 + strip % 4);
    EACH(i, EXTRAS) s->extras[i] = EXTRA(strip / 4, i);
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    uint shift = 0xc480 >> 4 * (strip % 4) & 15;  // 8 * ODD + 4 * SIDE compiles to an intrinsic that Oclgrind lacks
    int multiple = (s->extras[group] >> shift & 15) | (s->extras[4 + group % 2] >> (shift + group / 2 * 2) & 3) << 4;
    w->words[0] = FIELD(s->pieces[1], 2 * group, 2) | FIELD(s->pieces[0], 4 * SIDE + group, 1) << 2;
    w->scale = from_half(s->extras[6]) * (multiple - 32);
}

#else
// 128 bytes of low nibbles; 64 of upper bit pairs; a signed byte for each group, which multiplies the half scale.
#define ZERO_CODE 32
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    EACH(i, 2) s->pieces[i] = PIECE(strip / 4, 4 * SIDE + ODD + 2 * i);
    s->pieces[2] = PIECE(strip / 4, 8 + strip % 4);
    fetch_group_bytes(reader, row, strip, 12, s);
    s->extras[0] = EXTRA(strip / 4, 0);
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    w->words[0] = FIELD(s->pieces[group % 2], 4 * (group / 2), 4) | FIELD(s->pieces[2], 2 * group, 2) << 4;
    w->scale = from_half(s->extras[0]) * (char)GROUP_BYTE;
}
#endif

#elif defined(TYPE_TQ2_0) || defined(TYPE_I2_S)
// A byte holds four 2-bit codes, 32 columns apart. TQ2_0 has the first in its low bits, and ends in
// a half scale. I2_S has the first in its high bits, and one scale for the whole matrix.
#define ZERO_CODE 1
#define STRIP_GROUPS 2
#ifdef TYPE_TQ2_0
#define OWN_FETCH
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    EACH(i, 2) s->pieces[i] = PIECE(strip / 2, strip % 2 * 2 + i);
    s->extras[0] = EXTRA(strip / 2, 0);
}
#endif

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    EACH(run, 4) {
        uint shift = group * 4 + run / 2 * 2;
#ifdef TYPE_I2_S
        shift = 6 - shift;
#endif
        w->words[run] = FIELD(s->pieces[run % 2], shift, 2);
    }
    w->scale = EXTRAS ? from_half(s->extras[0]) : 1.0f;
}

#elif defined(TYPE_Q2_0) || defined(TYPE_PQ2_0)
// A half scale, then bytes that each hold four adjacent 2-bit codes.
#define ZERO_CODE 1
#define STRIP_GROUPS 2
#define INTERLEAVED
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    uint4 bytes = s->pieces[group], shifts = (uint4)(0, 2, 4, 6);
    w->words[0] = field(bytes.xxxx, shifts, 2);
    w->words[1] = field(bytes.yyyy, shifts, 2);
    w->words[2] = field(bytes.zzzz, shifts, 2);
    w->words[3] = field(bytes.wwww, shifts, 2);
    w->scale = from_half(s->extras[group / PIECES]);
}

#elif defined(TYPE_Q1_0)
// A half scale, then 128 bits, set for +scale and clear for -scale.
#define ZERO_CODE 1
#define STRIP_GROUPS 2
#define INTERLEAVED
#define QUARTER_AT(i) ((i) % 2 * 2 + (i) / 2)
INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    uint2 bits = group ? s->pieces[0].hi : s->pieces[0].lo;
    EACH(run, 4) {
        // A run's four nibbles get a byte each, one bit up, so that a set bit is a code of 2.
        uint sixteen = (run < 2 ? bits.x : bits.y) >> 16 * (run % 2) & 0xffffu;
        w->words[run] = (uint4)(sixteen << 1 | sixteen << 13) >> (uint4)(0, 1, 2, 3) & 0x02020202u;
    }
    w->scale = from_half(s->extras[0]);
}

#elif defined(TYPE_TQ1_0) || defined(TYPE_PTQ1_0)
// A byte is a fraction with five base-3 digits. A block has three stretches of bytes, each of which holds its
// columns a digit's worth at a time, the last with four digits only. A half scale ends it.
#define ZERO_CODE 1
#define STRIP_GROUPS (BLOCK_COLUMNS / GROUP_COLUMNS)

// Multiplying by a power of 3 brings a digit to the front. Alternate bytes get 16 bits to work in.
INLINE uint4 base_3_digits(uint4 bytes, uint4 power) {
    uint4 even = ((bytes & 0x00ff00ffu) * power & 0x00ff00ffu) * 3u;
    uint4 odd = ((bytes >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu) * 3u;
    return (even >> 8 & 0x00030003u) | (odd & 0x03000300u);
}

#define POWER(digit) (uint4)((uint)(0x511b090301ul >> 8 * (digit) & 255))
#define EXTRA_WORD(i) (s->extras[2 * (i)] | s->extras[2 * (i) + 1] << 16)

INLINE uint4 run_of_codes(const Strip *s, uint run) {
#ifdef TYPE_TQ1_0  // 32, 16 and 4 bytes
    if (run < 10) return base_3_digits(s->pieces[run % 2], POWER(run / 2));
    if (run < 15) return base_3_digits(s->pieces[2], POWER(run - 10));
    return base_3_digits((uint4)(EXTRA_WORD(0)), (uint4)(1, 3, 9, 27));
#else  // 16, 8 and 2 bytes
    if (run < 5) return base_3_digits(s->pieces[0], POWER(run));
    uint2 eight = (uint2)(EXTRA_WORD(0), EXTRA_WORD(1));
    if (run < 7) return base_3_digits(eight.xyxy, POWER(2 * (run - 5)) * (uint4)(1, 1, 3, 3));
    // The last two bytes, and above them the same with their second digits in front.
    uint two = s->extras[4], four = two | (two * 3 & 255) << 16 | (two >> 8) * 3 << 24;
    return base_3_digits((uint4)(eight.x, eight.y, four, four), (uint4)(81, 81, 1, 9));
#endif
}

INLINE void unpack(const Strip *s, uint strip, uint group, Weights *w) {
    EACH(run, 4) w->words[run] = run_of_codes(s, 4 * group + run);
    w->scale = from_half(s->extras[EXTRAS - 1]);
}
#endif

#ifndef OWN_FETCH
// Whole blocks. One that the row lacks meets activations of zero, so the last block can stand in for it.
#define STRIP_BLOCKS (STRIP_COLUMNS / BLOCK_COLUMNS)
ROUTINE void fetch(Reader *reader, Row row, uint strip, Strip *s) {
    EACH(b, STRIP_BLOCKS) {
        uint block = b ? min(strip * STRIP_BLOCKS + b, reader->blocks - 1) : strip * STRIP_BLOCKS;
        EACH(i, PIECES) s->pieces[b * PIECES + i] = PIECE(block, i);
        EACH(i, EXTRAS) s->extras[b * EXTRAS + i] = EXTRA(block, i);
    }
}
#endif

#ifndef RUN_ORDER
#define RUN_ORDER 0xfedcba9876543210ul
#endif
#ifndef QUARTER_AT
#define QUARTER_AT(i) (i)
#endif
