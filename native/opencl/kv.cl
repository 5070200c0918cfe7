// How KV is stored: as halves, or with KV_Q8_0 as int8 codes and their scales.
//
// A layer's elements are [keys, values][head][slice][token][16]: a head is cut into slices of 16, so that
// a slice of all the block's tokens is one line of the arena whatever the head size. Its scales are
// [keys, values][head][group][token], and come after all layers' elements, which keeps those lines aligned.
// A sequence's blocks follow one another under its page table, each padded to whole pages.

#define KEYS 0
#define VALUES 1

#ifdef KV_Q8_0
#define ELEMENT_BYTES 1
#define SCALED_TOGETHER KV_GROUP_VALUES
#else
#define ELEMENT_BYTES 2
#define SCALED_TOGETHER 4
#endif

typedef struct {
    ulong block_stride;
    ulong elements, scales;  // where the layer's begin in a block
    uint heads, head_size;
    uint window, unused;  // the positions that a token sees, or NO_WINDOW
} Layer;

// Elements and scales lie in different pages, so each has a cursor.
typedef struct {
    Cursor elements, scales;
    uint start;  // the position at which their table begins
} Cache;

INLINE Cache cache_of(Cursor arena, global uchar *scratch, Layer layer, global const Token *token) {
    bool whole = layer.window == NO_WINDOW;
    arena = under(arena, TABLE(whole ? token->kv_table : token->window_table));
    return (Cache){arena, arena, whole ? 0 : token->window_start};
}

INLINE uint first_seen(Layer layer, uint position) { return max(position + 1, layer.window) - layer.window; }

// The difference from a later position wraps round to more than any window.
INLINE int4 sees(Layer layer, uint4 positions, uint other) { return positions - other < layer.window; }

// A dimension of a position. Those of the block's later positions can be reached from it.
typedef struct { global uchar *element; global half *scale; } Line;

ROUTINE Line line_at(Cache *cache, Layer layer, uint side, uint kv_head, uint position, uint dimension) {
    ulong block = (position - cache->start) / KV_BLOCK_TOKENS * layer.block_stride;
    uint slot = position % KV_BLOCK_TOKENS, head = side * layer.heads + kv_head;
    uint slice = head * (layer.head_size / 16) + dimension / 16;
    ulong element = ((ulong)slice * KV_BLOCK_TOKENS + slot) * 16 + dimension % 16;
    Line line = {locate(&cache->elements, block + layer.elements + element * ELEMENT_BYTES), 0};
#ifdef KV_Q8_0
    uint group = head * ((layer.head_size + KV_GROUP_VALUES - 1) / KV_GROUP_VALUES) + dimension / KV_GROUP_VALUES;
    line.scale = (global half *)locate(&cache->scales, block + layer.scales + 2 * (group * KV_BLOCK_TOKENS + slot));
#endif
    return line;
}

#ifdef KV_Q8_0

INLINE float line_scale(Line line, uint later) { return from_half(((global const ushort *)line.scale)[later]); }

// By shifts, since compilers load a vector of chars a few bytes at a time.
INLINE float4 from_codes(int codes) { return convert_float4((int4)(codes) << (int4)(24, 16, 8, 0) >> 24); }

INLINE float4 load_four(Line line, uint later) {
    return from_codes(((global const int *)line.element)[4 * later]) * line_scale(line, later);
}

ROUTINE void load_slice(Line line, uint later, float4 x[4]) {
    int4 codes = ((global const int4 *)line.element)[later];
    x[0] = from_codes(codes.x), x[1] = from_codes(codes.y), x[2] = from_codes(codes.z), x[3] = from_codes(codes.w);
    EACH(i, 4) x[i] *= line_scale(line, later);
}

// `largest` is that of the group, as from `largest_of_4`. Whatever the codes, a scale that is not finite
// loads as no finite value.
INLINE void store_four(Line line, float4 x, uint dimension, uint largest) {
    uchar bytes[2] __attribute__((aligned(2)));
    vstore_half_rte(as_float(largest) / 127.0f, 0, (half *)bytes);
    ushort rounded = bytes[0] | bytes[1] << 8;
    float scale = from_half(rounded);
    if (dimension % KV_GROUP_VALUES == 0) *(global ushort *)line.scale = rounded;
    // A denormal scale may have been rounded far down, even to zero.
    float4 codes = scale > 0.0f ? fmin(fmax(rint(x / scale), -127.0f), 127.0f) : 0.0f;
    *(global char4 *)line.element = convert_char4(codes);
}

#else

INLINE float4 load_four(Line line, uint later) {
    return from_4_halves(((global const uint2 *)line.element)[4 * later]);
}

ROUTINE void load_slice(Line line, uint later, float4 x[4]) {
    EACH(i, 2) {
        uint4 halves = ((global const uint4 *)line.element)[2 * later + i];
        x[2 * i] = from_4_halves(halves.lo), x[2 * i + 1] = from_4_halves(halves.hi);
    }
}

INLINE void store_four(Line line, float4 x, uint dimension, uint largest) {
    vstore_half4_rte(x, 0, (global half *)line.element);
}

#endif
