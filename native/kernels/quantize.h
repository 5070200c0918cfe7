// Quantizes a matrix's input, in the order that its weights unpack in.
//
// For decode, a token is a row of slices: the planes, then a vector of scales and one of starts.
// For prefill, a token is a record for each group: its planes, its scale and its start. The records
// lie in the order they are read in: by band of columns, by tile of tokens, by group, by token.
//
// A sum begins at `start`, minus the offset times the inputs, which takes the offset out of the codes.
// Types with a `least` have no offset, and `start` holds the float that multiplies `least`.
#pragma once
#include "source.h"
#include "unpack.h"

enum { SPAN = 256 };  // every type's grouping repeats after this many columns

INLINE size_t slice_bytes(format f) { return (f.planes + (f.kind == FLOAT ? 0 : 2)) * VECTOR_BYTES; }
INLINE size_t decode_token_bytes(format f, int width) { return slices_in(f, width) * slice_bytes(f); }

INLINE size_t record_bytes(format f) { return 16 * f.planes + (f.kind == FLOAT ? 0 : 8); }
INLINE int band_columns(format f) { return f.kind == FLOAT ? SPAN : BAND_COLUMNS; }
INLINE int tile_tokens(format f) { return f.kind == WIDE ? WIDE_TILE_TOKENS : TILE_TOKENS; }
INLINE int groups_in(format f, int columns) { return slices_in(f, columns) * PIECES; }

// Where a tile's records for the band that starts at `column` begin.
INLINE size_t tile_offset(format f, int width, int tokens, int column, int tile) {
    size_t earlier_bands = (size_t)groups_in(f, column) * divide_up(tokens, tile_tokens(f));
    size_t earlier_tiles = (size_t)groups_in(f, min(band_columns(f), width - column)) * tile;
    return (earlier_bands + earlier_tiles) * tile_tokens(f) * record_bytes(f);
}

static size_t input_bytes(nx_type type, int width, int tokens, int generated) {
    format f = format_of(type);
    size_t records = (size_t)groups_in(f, width) * divide_up(tokens, tile_tokens(f)) * tile_tokens(f);
    return generated * decode_token_bytes(f, width) + records * record_bytes(f);
}

typedef struct {
    bytes planes[MOST_PLANES];
    float scale[PIECES];
    ints start;
} input_slice;

INLINE void reorder_group(format f, piece planes[MOST_PLANES]) {
    uint8_t columns[64], dealt[4][16];
    memcpy(columns, planes, sizeof columns);
    if (f.order == DEALT) {
        for (int i = 0; i < 16; i++) EACH(k, 4) dealt[k][i] = columns[4 * i + k];
    } else {
        for (int i = 0; i < 8; i++) EACH(k, 8) dealt[k % 4][k / 4 * 8 + i] = columns[8 * i + k];
    }
    memcpy(planes, dealt, sizeof dealt);
}

INLINE input_slice quantize_slice(format f, const float *span, int index) {
    input_slice out = {0};
    if (f.kind == FLOAT) {
        EACH(k, 4) out.planes[k] = load_bytes(span + (4 * index + k) * LANES);
        return out;
    }
    piece parts[MOST_PLANES][PIECES];
    EACH(j, PIECES) {
        float values[16 * MOST_PLANES];
        EACH(k, f.planes) for (int i = 0; i < 16; i += LANES)
            store_floats(values + 16 * k + i, load_floats(span + 16 * run_of(f, index * PIECES + j, k) + i));
        int32_t bits = largest_magnitude_bits(values, 16 * f.planes);
        float largest = load_float(&bits), factor = largest > 1e-36f ? 127 / largest : 0;
        out.scale[j] = largest / 127;
        piece planes[MOST_PLANES];
        EACH(k, f.planes) planes[k] = round_to_bytes(values + 16 * k, factor);
        if (f.order == DEALT || f.order == BITS) reorder_group(f, planes);
        EACH(k, f.planes) parts[k][j] = planes[k];
    }
    bytes offset = (uint8_t)(f.has_least ? 1 : f.offset) + (bytes){0};
    EACH(k, f.planes) {
        out.planes[k] = join(parts[k]);
        if (f.has_least || f.offset) out.start = dot(f, out.start, offset, -out.planes[k]);
    }
    if (f.has_least) out.start = (ints)(sums_to_floats(f, out.start) * by_piece(out.scale));
    return out;
}

INLINE void write_slice(format f, const input_slice *input, uint8_t *to) {
    EACH(k, f.planes) store_floats(to + k * VECTOR_BYTES, (floats)input->planes[k]);
    if (f.kind == FLOAT) return;
    store_floats(to + f.planes * VECTOR_BYTES, by_piece(input->scale));
    store_floats(to + (f.planes + 1) * VECTOR_BYTES, (floats)input->start);
}

INLINE void write_records(format f, const input_slice *input, uint8_t *to) {
    EACH(j, PIECES) {
        uint8_t *record = to + j * tile_tokens(f) * record_bytes(f);
        EACH(k, f.planes) memcpy(record + 16 * k, (const uint8_t *)&input->planes[k] + 16 * j, 16);
        if (f.kind == FLOAT) continue;
        ints total = {0};
        EACH(lane, 4) {
            ints start = splat_int(input->start[4 * j + lane]);
            total = f.has_least        ? (ints)((floats)total + (floats)start)
                    : f.kind == NARROW ? add_narrow(total, start)
                                       : total + start;
        }
        memcpy(record + 16 * f.planes, &input->scale[j], 4);
        memcpy(record + 16 * f.planes + 4, &total, 4);
    }
}

static void read_span(const source_row *row, int column, float span[SPAN]) {
    source_row local = *row;  // so that the stores can't be taken to change it
    for (int i = 0; i < SPAN; i += LANES) store_floats(span + i, read_row(&local, column + i));
}

// `prompt_tokens` is 0 for decode, where `to` is the token's own row.
INLINE void quantize_token(format f, const source_row *row, uint8_t *to, int prompt_tokens, int prompt_token) {
    for (int column = 0; column < row->width; column += SPAN) {
        _Alignas(64) float span[SPAN];
        read_span(row, column, span);
        int in_band = column % band_columns(f);
        for (int index = 0; index < slices_in(f, min(SPAN, row->width - column)); index++) {
            input_slice input = quantize_slice(f, span, index);
            if (!prompt_tokens) {
                write_slice(f, &input, to + (slices_in(f, column) + index) * slice_bytes(f));
                continue;
            }
            size_t tile = tile_offset(f, row->width, prompt_tokens, column - in_band, prompt_token / tile_tokens(f));
            int record = (groups_in(f, in_band) + index * PIECES) * tile_tokens(f) + prompt_token % tile_tokens(f);
            write_records(f, &input, to + tile + record * record_bytes(f));
        }
    }
}
