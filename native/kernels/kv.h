// How a KV block holds a head: its keys as (head_size, tokens), then its values as (tokens, head_size).
// In q8_0 each of these two sides is followed by its float16 scales, as (groups, tokens).
#pragma once
#include "vector.h"

enum { BLOCK = NX_KV_BLOCK_TOKENS, KV_GROUP = NX_KV_GROUP_VALUES, LARGEST_HEAD = 512, HALF_NAN = 0x7e00 };

INLINE int element_bytes(nx_kv_type type) { return type == NX_KV_F16 ? 2 : 1; }
INLINE int scale_count(nx_kv_type type, int size) { return type == NX_KV_F16 ? 0 : divide_up(size, KV_GROUP); }
INLINE int side_bytes(nx_kv_type type, int size) {
    return BLOCK * (size * element_bytes(type) + 2 * scale_count(type, size));
}
// Where in a side the scales of a q8_0 dimension lie.
INLINE int scales_offset(int size, int dimension) { return BLOCK * (size + 2 * (dimension / KV_GROUP)); }
INLINE floats load_elements(nx_kv_type type, const uint8_t *from) {
    return type == NX_KV_F16 ? load_halves(from) : load_chars(from);
}

INLINE uint8_t *keys_in(nx_kv_type type, const nx_attention *op, const nx_run *run, int kv_head, int position) {
    uint8_t *block = (op->window ? run->window_blocks : run->kv_blocks)[position / BLOCK];
    return block + op->kv_offset + (size_t)kv_head * 2 * side_bytes(type, op->head_size);
}

// One token's key or value.
typedef struct {
    uint8_t elements[2 * LARGEST_HEAD];
    uint16_t scales[LARGEST_HEAD / KV_GROUP];
} packed_head;

// These two return whether what they stored is finite.
INLINE bool pack_halves(const float *from, int size, packed_head *to) {
    floats zeros = splat(0);
    for (int d = 0; d < size; d += LANES) {
        store_halves(to->elements + 2 * d, load_floats(from + d));
        zeros += load_halves(to->elements + 2 * d) * 0.0f;
    }
    return !any_lane(zeros != 0.0f);
}

static bool pack_codes(const float *from, int size, packed_head *to) {
    bool finite = true;
    for (int first = 0; first < size; first += KV_GROUP) {
        const int stop = min(first + KV_GROUP, size);
        int32_t largest = 0;
        for (int d = first; d < stop; d += 16) largest = max(largest, largest_magnitude_bits(from + d, 16));
        uint16_t halves[LANES];
        store_halves(halves, splat(load_float(&largest) / 127));
        const float scale = load_halves(halves)[0];
        finite &= isfinite(scale) != 0;
        to->scales[first / KV_GROUP] = isfinite(scale) ? halves[0] : HALF_NAN;
        for (int d = first; d < stop; d += 16) {
            float steps[16];
            // A denormal scale may have been rounded far down, even to zero.
            EACH(v, 16 / LANES) {
                floats step = scale > 0 ? load_floats(from + d + v * LANES) / scale : splat(0);
                store_floats(steps + v * LANES, -larger(-larger(step, splat(-127)), splat(-127)));
            }
            piece codes = round_to_bytes(steps);
            memcpy(to->elements + d, &codes, sizeof codes);
        }
    }
    return finite;
}

INLINE bool pack_head(nx_kv_type type, const float *from, int size, packed_head *to) {
    return type == NX_KV_F16 ? pack_halves(from, size, to) : pack_codes(from, size, to);
}

INLINE void store_token(nx_kv_type type, const float *key, const float *value, int size, uint8_t *keys, int slot) {
    const int width = element_bytes(type);
    uint8_t *values = keys + side_bytes(type, size);
    packed_head k, v;
    pack_head(type, key, size, &k);
    // Earlier tokens of a tile weigh this value by zero, which must give zero. So if it is not
    // finite, the key carries the NaN instead, and only the tokens that see it are spoiled.
    if (!pack_head(type, value, size, &v)) {
        v = (packed_head){0};
        memcpy(type == NX_KV_F16 ? (void *)k.elements : k.scales, &(uint16_t){HALF_NAN}, 2);
    }
    for (int d = 0; d < size; d++) memcpy(keys + (d * BLOCK + slot) * width, k.elements + d * width, width);
    for (int at = 0; at < size * width; at += 16) memcpy(values + slot * size * width + at, v.elements + at, 16);
    for (int group = 0; group < scale_count(type, size); group++) {
        const int at = scales_offset(size, group * KV_GROUP) + 2 * slot;
        memcpy(keys + at, k.scales + group, 2);
        memcpy(values + at, v.scales + group, 2);
    }
}
