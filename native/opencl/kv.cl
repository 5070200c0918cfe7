// How KV is stored: as halves, or with KV_Q8_0 as int8 codes and their scales.
//
// A block's elements are [layer][keys, values][head][slice][token][16]: a head is cut into slices of
// 16, so that a slice of all the block's tokens is one line of the arena whatever the head size.
// Scales come after all elements, which keeps those lines aligned: [layer][keys, values][head][group][token].
// A sequence's blocks follow one another under its page table, each padded to whole pages.

#define KEYS 0
#define VALUES 1

#ifdef KV_Q8_0
#define ELEMENT_BYTES 1
#else
#define ELEMENT_BYTES 2
#endif

typedef struct {
    ulong block_stride;
    uint index, layers, heads, head_size;
} Layer;

// Elements and scales lie in different pages, so each has a cursor.
typedef struct { Cursor elements, scales; } Cache;
#define CACHE(table) {CURSOR(table), CURSOR(table)}

// A dimension of a position. Those of the block's later positions can be reached from it.
typedef struct { global uchar *element; global half *scale; } Line;

INLINE Line line_at(Cache *cache, Layer layer, uint side, uint kv_head, uint position, uint dimension) {
    ulong block = position / KV_BLOCK_TOKENS * layer.block_stride;
    uint slot = position % KV_BLOCK_TOKENS, head = (layer.index * 2 + side) * layer.heads + kv_head;
    uint slice = head * (layer.head_size / 16) + dimension / 16;
    ulong element = ((ulong)slice * KV_BLOCK_TOKENS + slot) * 16 + dimension % 16;
    Line line = {locate(&cache->elements, block + element * ELEMENT_BYTES), 0};
#ifdef KV_Q8_0
    ulong scales = block + (ulong)layer.layers * 2 * layer.heads * layer.head_size * KV_BLOCK_TOKENS;
    uint group = head * ((layer.head_size + KV_GROUP_VALUES - 1) / KV_GROUP_VALUES) + dimension / KV_GROUP_VALUES;
    line.scale = (global half *)locate(&cache->scales, scales + 2 * (group * KV_BLOCK_TOKENS + slot));
#endif
    return line;
}

#ifdef KV_Q8_0

INLINE float load_element(Line line, uint later) {
    return (char)line.element[16 * later] * vload_half(later, line.scale);
}
INLINE float16 load_slice(Line line) {
    return convert_float16(*(global char16 *)line.element) * vload_half(0, line.scale);
}

// A scale that is not finite leaves codes of zero, which load as NaN.
INLINE void store_element(Line line, local const float *head, uint dimension, uint head_size) {
    uint first = dimension - dimension % KV_GROUP_VALUES, largest = 0;  // as bits, NaN is the largest
    for (uint i = first; i < min(first + KV_GROUP_VALUES, head_size); i++)
        largest = max(largest, as_uint(head[i]) & INT_MAX);
    ushort rounded;
    vstore_half_rte(as_float(largest) / 127.0f, 0, (half *)&rounded);
    float scale = vload_half(0, (half *)&rounded);
    if (dimension == first) *(global ushort *)line.scale = rounded;
    // A denormal scale may have been rounded far down, even to zero.
    *(global char *)line.element = scale > 0.0f ? max(convert_char_sat_rte(head[dimension] / scale), (char)-127) : 0;
}

#else

INLINE float load_element(Line line, uint later) { return vload_half(16 * later, (global half *)line.element); }
INLINE float16 load_slice(Line line) { return vload_half16(0, (global half *)line.element); }

INLINE void store_element(Line line, local const float *head, uint dimension, uint head_size) {
    vstore_half_rte(head[dimension], 0, (global half *)line.element);
}

#endif
