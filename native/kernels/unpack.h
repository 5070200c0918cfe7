// One unpack routine for each tensor type. The loops that use them know no type's layout.
//
// A row is cut into groups: the columns that share one activation scale (nexamux/backends/activations.py).
// A group unpacks to `planes` pieces of 16 one-byte codes, with weight = (code - offset) * scale - least.
// A slice is the PIECES groups that fill one vector in each plane.
#pragma once
#include "vector.h"

enum { MOST_PLANES = 4 };

typedef enum { NARROW, WIDE, FLOAT } code_kind;  // FLOAT planes hold the weights themselves, 4 to a piece

// Which column of the row is byte i of plane k of a group.
typedef enum {
    PLAIN,    // 16k + i of the group's own columns
    DEALT,    // 4i + k
    BITS,     // 8(i % 8) + 4(i / 8) + k
    STRIDED,  // two groups take turns at the runs of 16 in each 128 columns
    BASE_3,   // see unpack_tq1_0
} column_order;

typedef struct {
    int block_weights, block_bytes;
    code_kind kind;
    int planes, offset;
    column_order order;
    bool has_least;
} format;

INLINE format format_of(nx_type type) {
    switch (type) {
    case NX_F32: return (format){1, 4, FLOAT, 4, 0, PLAIN, false};
    case NX_F16:
    case NX_BF16: return (format){1, 2, FLOAT, 4, 0, PLAIN, false};
    case NX_Q4_0: return (format){32, 18, NARROW, 2, 8, PLAIN, false};
    case NX_Q5_0: return (format){32, 22, WIDE, 2, WIDE_OFFSET, PLAIN, false};
    case NX_Q8_0: return (format){32, 34, WIDE, 2, WIDE_OFFSET, PLAIN, false};
    case NX_Q4_K: return (format){256, 144, NARROW, 2, 0, PLAIN, true};
    case NX_Q5_K: return (format){256, 176, WIDE, 2, 0, PLAIN, true};
    case NX_Q6_K: return (format){256, 210, WIDE, 1, WIDE_OFFSET, PLAIN, false};
    case NX_TQ1_0: return (format){256, 54, NARROW, 4, 1, BASE_3, false};
    case NX_TQ2_0: return (format){256, 66, NARROW, 4, 1, STRIDED, false};
    case NX_I2_S: return (format){128, 32, NARROW, 4, 1, STRIDED, false};
    case NX_Q1_0: return (format){128, 18, NARROW, 4, 1, BITS, false};
    case NX_Q2_0: return (format){64, 18, NARROW, 4, 1, DEALT, false};
    case NX_PQ2_0: return (format){128, 34, NARROW, 4, 1, DEALT, false};
    default: __builtin_unreachable();
    }
}

#define EACH_TYPE(X) \
    X(F32) X(F16) X(BF16) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K) X(TQ1_0) X(TQ2_0) X(I2_S) X(Q1_0) \
    X(Q2_0) X(PQ2_0)

INLINE int group_columns(format f) { return f.kind == FLOAT ? 16 : 16 * f.planes; }
INLINE int slice_columns(format f) { return PIECES * group_columns(f); }
INLINE int slices_in(format f, int columns) { return divide_up(columns, slice_columns(f)); }
// A period is the fewest columns that are both whole blocks and whole slices.
INLINE int period_columns(format f) { return max(f.block_weights, slice_columns(f)); }
// Slices in a row that have the same scales.
INLINE int slices_per_scale(format f) {
    return f.kind == NARROW && f.planes == 4 ? slices_in(f, period_columns(f)) : 1;
}
INLINE size_t bytes_for(format f, int columns) { return (size_t)(columns / f.block_weights) * f.block_bytes; }

// The run of 16 columns that makes up a plane, before DEALT or BITS shuffle the group.
INLINE int run_of(format f, int group, int plane) {
    static const uint8_t base_3[4][4] = {{0, 2, 4, 6}, {1, 3, 5, 7}, {10, 11, 12, 13}, {8, 9, 14, 15}};
    if (f.order == STRIDED) return group / 2 * 8 + plane * 2 + group % 2;
    if (f.order == BASE_3) return group / 4 * 16 + base_3[group % 4][plane];
    return group * f.planes + plane;
}

INLINE int column_of(format f, int group, int plane, int byte) {
    if (f.order == DEALT) return group * 64 + 4 * byte + plane;
    if (f.order == BITS) return group * 64 + 8 * (byte % 8) + 4 * (byte / 8) + plane;
    return 16 * run_of(f, group, plane) + byte;
}

typedef struct {
    bytes planes[MOST_PLANES];
    float scale[PIECES], least[PIECES];
    bool quadrupled[MOST_PLANES];  // codes left at four times their value, which saves a shift
} slice;

// Where a slice's groups lie: each one's block, and its number within that block.
typedef struct {
    const uint8_t *block[PIECES];
    int part[PIECES];
} places;

// 16 bytes for each group, from `start` + `step` * part into its block.
INLINE bytes gather(const places *at, int start, int step) {
    const uint8_t *from[PIECES];
    piece parts[PIECES];
    EACH(j, PIECES) from[j] = at->block[j] + start + step * at->part[j];
    bool adjacent = true;
    EACH(j, PIECES) adjacent &= from[j] - from[0] == 16 * j;
    if (__builtin_constant_p(adjacent) && adjacent) return load_once(from[0]);
    EACH(j, PIECES) parts[j] = load_piece(from[j]);
    return join(parts);
}

INLINE void scales_at(const places *at, int offset, slice *out) {
    EACH(j, PIECES) out->scale[j] = half_at(at->block[j] + offset);
}

INLINE bytes field(bytes packed, int shift, uint8_t mask) { return (bytes)((pairs)packed >> shift) & mask; }
INLINE bytes wide_codes(bytes values) { return values ^ WIDE_OFFSET; }

typedef uint16_t piece_pairs __attribute__((vector_size(16)));
typedef uint32_t piece_words __attribute__((vector_size(16)));
typedef uint64_t piece_longs __attribute__((vector_size(16)));

INLINE piece piece_field(const uint8_t *from, int shift, uint8_t mask) {
    return (piece)((piece_pairs)load_piece(from) >> shift) & mask;
}

// Plane k takes the two bits, or the one, at `shift`.
INLINE void take_field(bytes packed, int shift, uint8_t mask, bool may_quadruple, int k, slice *out) {
    out->quadrupled[k] = may_quadruple && shift % 4 == 2;
    out->planes[k] = out->quadrupled[k] ? field(packed, shift - 2, mask << 2) : field(packed, shift, mask);
}

// Q2_0 and PQ2_0: a half scale, then four consecutive 2-bit codes a byte, lowest first.
// TQ2_0: 64 bytes whose four codes lie 32 columns apart, then the scale.
INLINE void unpack_2_bit(const places *at, int codes_offset, int scale_offset, bool may_quadruple, slice *out) {
    bytes packed = gather(at, codes_offset, 16);
    EACH(k, 4) take_field(packed, 2 * k, 3, may_quadruple, k, out);
    scales_at(at, scale_offset, out);
}

// As TQ2_0 but highest code first, and with one scale for the whole matrix.
INLINE void unpack_i2_s(const places *at, bool may_quadruple, slice *out) {
    bytes packed = gather(at, 0, 16);
    EACH(k, 4) take_field(packed, 6 - 2 * k, 3, may_quadruple, k, out);
    EACH(j, PIECES) out->scale[j] = 1;
}

// A half scale, then a bit a weight, lowest first. The code is twice the bit.
INLINE void unpack_q1_0(const places *at, bool may_quadruple, slice *out) {
    piece parts[PIECES];
    EACH(j, PIECES) {
        uint64_t bits = load_u64(at->block[j] + 2 + 8 * at->part[j]);
        parts[j] = (piece)(piece_longs){bits, bits};
    }
    typedef uint64_t longs __attribute__((vector_size(VECTOR_BYTES)));
    static const uint64_t nibble_shifts[] = {0, 4, 0, 4, 0, 4, 0, 4};
    bytes nibbles = (bytes)((longs)join(parts) >> (longs)load_bytes(nibble_shifts));
    EACH(k, 4) take_field(k % 2 ? nibbles : nibbles + nibbles, k / 2 * 2, 2, may_quadruple, k, out);
    scales_at(at, 0, out);
}

// 48 bytes of five base-3 digits, 4 bytes of four, then the scale. Digit k of a byte is the third of
// 256 that byte * 3^k falls in. Three groups take four digits of 16 bytes each; the last takes the rest.
INLINE void unpack_tq1_0(const places *at, slice *out) {
    static const uint16_t powers[] = {1, 3, 9, 27};
    bytes turned = {0};  // with the top bit flipped, which tripling preserves, so that signed compares work
    EACH(k, 4) {
        if (at->part[PIECES - 1] < 3) {
            turned = k ? turned + turned + turned : gather(at, 0, 16) ^ 0x80;
        } else {
            piece parts[PIECES], factors[PIECES];
            EACH(j, PIECES) {
                const uint8_t *block = at->block[j];
                int part = at->part[j];
                bool last_bytes = part == 3 && k == 3;
                parts[j] = last_bytes ? (piece)((uint32_t)load_int(block + 48) + (piece_words){0})
                                      : load_piece(block + 16 * (part < 3 ? part : k));
                factors[j] = last_bytes ? (piece)(piece_pairs){1, 1, 3, 3, 9, 9, 27, 27}
                                        : (piece)((uint16_t)(part < 3 ? powers[k] : 81) + (piece_pairs){0});
            }
            pairs both = (pairs)join(parts), factor = (pairs)join(factors);
            turned = (bytes)(((both * factor) & 0xff) | (both & 0xff00) * factor) ^ 0x80;
        }
        out->planes[k] = (bytes)((((chars)turned > -43) & 1) - ((chars)turned > 42));
    }
    scales_at(at, 52, out);
}

// A half scale, then 16 bytes: the low nibbles are the first 16 weights, the high ones the rest.
INLINE void unpack_q4_0(const places *at, slice *out) {
    bytes packed = gather(at, 2, 0);
    EACH(k, 2) out->planes[k] = field(packed, 4 * k, 15);
    scales_at(at, 0, out);
}

// As Q4_0, with 32 fifth bits before the nibbles.
INLINE void unpack_q5_0(const places *at, slice *out) {
    const uint64_t every_byte = 0x0101010101010101, own_bit = 0x8040201008040201;
    bytes packed = gather(at, 6, 0);
    EACH(k, 2) {
        piece fifth[PIECES];
        EACH(j, PIECES) {
            const uint8_t *bits = at->block[j] + 2 + 2 * k;
            fifth[j] = (piece)((piece_longs){bits[0] * every_byte, bits[1] * every_byte} & own_bit);
        }
        out->planes[k] = wide_codes(field(packed, 4 * k, 15) - ((bytes)(join(fifth) == 0) & 16));
    }
    scales_at(at, 0, out);
}

// A half scale, then 32 int8.
INLINE void unpack_q8_0(const places *at, slice *out) {
    EACH(k, 2) out->planes[k] = wide_codes(gather(at, 2 + 16 * k, 0));
    scales_at(at, 0, out);
}

// Q4_K and Q5_K: two halves that multiply eight 6-bit scales and minimums, packed in 12 bytes; for Q5_K,
// 32 bytes with each group's fifth bits in one bit; then 32 bytes of nibbles for each two groups.
INLINE void unpack_k_with_least(const places *at, bool fifth_bit, slice *out) {
    EACH(k, 2) {
        piece parts[PIECES];
        EACH(j, PIECES) {
            const uint8_t *codes = at->block[j] + 16 + 16 * k;
            int part = at->part[j];
            parts[j] = piece_field(codes + 32 * (fifth_bit + part / 2), 4 * (part % 2), 15);
            if (fifth_bit) parts[j] |= (piece)((piece_pairs)piece_field(codes, part, 1) << 4);
        }
        out->planes[k] = join(parts);
    }
    EACH(j, PIECES) {
        const uint8_t *block = at->block[j], *packed = block + 4 + at->part[j] % 4;
        bool early = at->part[j] < 4;
        int scale = early ? packed[0] & 63 : (packed[8] & 15) | (packed[0] >> 6) << 4;
        int least = early ? packed[4] & 63 : packed[8] >> 4 | (packed[4] >> 6) << 4;
        out->scale[j] = half_at(block) * (float)scale;
        out->least[j] = half_at(block + 2) * (float)least;
    }
}

// 128 bytes of low nibbles, 64 of top bit pairs, an int8 scale for each 16 weights, and a half over those.
INLINE void unpack_q6_k(const places *at, slice *out) {
    piece parts[PIECES];
    EACH(j, PIECES) {
        const uint8_t *block = at->block[j];
        int part = at->part[j], half = part / 8, run = part % 8;
        piece top = piece_field(block + 128 + 32 * half + 16 * (run % 2), run / 2 * 2, 3);
        parts[j] = piece_field(block + 64 * half + 16 * (run % 4), run / 4 * 4, 15) | (piece)((piece_pairs)top << 4);
        out->scale[j] = half_at(block + 208) * (float)(int8_t)block[192 + part];
    }
    out->planes[0] = wide_codes(join(parts) - 32);
}

INLINE void unpack_floats(nx_type type, const uint8_t *from, int columns, slice *out) {
    int size = format_of(type).block_bytes;
    uint8_t padded[4 * VECTOR_BYTES];
    if (columns < 4 * LANES) {
        memset(padded, 0, sizeof padded);
        from = memcpy(padded, from, (size_t)columns * size);
    }
    EACH(k, 4) {
        const uint8_t *plane = from + k * LANES * size;
        out->planes[k] = (bytes)(type == NX_F32   ? load_floats(plane)
                                 : type == NX_F16 ? load_halves(plane)
                                                  : load_bfloats(plane));
    }
}

// Slice `index` of a period that has `columns` columns. A row's last period may be short: its last group
// then stands in for the missing ones, whose inputs are zero, so nothing past the row is read.
INLINE slice unpack(nx_type type, const uint8_t *period, int index, int columns, bool may_quadruple) {
    format f = format_of(type);
    slice out = {0};
    if (f.kind == FLOAT) {
        unpack_floats(type, period, columns, &out);
        return out;
    }
    places at;
    int groups_in_block = f.block_weights / group_columns(f);
    EACH(j, PIECES) {
        unsigned group = min(index * PIECES + j, columns / group_columns(f) - 1);
        at.block[j] = period + group / groups_in_block * f.block_bytes;
        at.part[j] = group % groups_in_block;
    }
    switch (type) {
    case NX_Q2_0:
    case NX_PQ2_0: unpack_2_bit(&at, 2, 0, may_quadruple, &out); break;
    case NX_TQ2_0: unpack_2_bit(&at, 0, 64, may_quadruple, &out); break;
    case NX_I2_S: unpack_i2_s(&at, may_quadruple, &out); break;
    case NX_Q1_0: unpack_q1_0(&at, may_quadruple, &out); break;
    case NX_TQ1_0: unpack_tq1_0(&at, &out); break;
    case NX_Q4_0: unpack_q4_0(&at, &out); break;
    case NX_Q5_0: unpack_q5_0(&at, &out); break;
    case NX_Q8_0: unpack_q8_0(&at, &out); break;
    case NX_Q4_K: unpack_k_with_least(&at, false, &out); break;
    case NX_Q5_K: unpack_k_with_least(&at, true, &out); break;
    case NX_Q6_K: unpack_q6_k(&at, &out); break;
    default: __builtin_unreachable();
    }
    return out;
}

// Runs the statement for each slice of `count` columns from `start`, with the slice's first column in
// `column` and the call that unpacks it as UNPACK_SLICE.
#define EACH_SLICE(f, start, count, ...)                                                          \
    do {                                                                                          \
        const uint8_t *period = (start);                                                          \
        int column = 0;                                                                           \
        for (int left = (count) / period_columns(f); left > 0; left--) {                          \
            const int period_width = period_columns(f);                                           \
            EACH(slice_index, slices_in(f, period_width)) {                                       \
                __VA_ARGS__;                                                                      \
                column += slice_columns(f);                                                       \
            }                                                                                     \
            period += bytes_for(f, period_width);                                                 \
        }                                                                                         \
        if (f.block_weights < slice_columns(f) && column < (count)) {                             \
            const int period_width = (count) - column, slice_index = 0;                           \
            __VA_ARGS__;                                                                          \
        }                                                                                         \
    } while (0)
#define UNPACK_SLICE(type, row_offset, may_quadruple) \
    unpack(type, period + (row_offset), slice_index, period_width, may_quadruple)

INLINE ints products(format f, bytes codes, bytes inputs) {
    if (f.kind == FLOAT) return (ints)((floats)codes * (floats)inputs);
    return f.kind == NARROW ? products_narrow(codes, inputs) : products_wide(codes, inputs);
}

INLINE ints dot(format f, ints sums, bytes codes, bytes inputs) {
    if (f.kind == FLOAT) return (ints)multiply_add((floats)codes, (floats)inputs, (floats)sums);
    return f.kind == NARROW ? dot_narrow(sums, codes, inputs) : dot_wide(sums, codes, inputs);
}

INLINE floats sums_to_floats(format f, ints sums) { return to_floats(f.kind == NARROW ? widen(sums) : sums); }
