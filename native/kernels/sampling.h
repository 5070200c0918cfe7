// The passes over a vocabulary that sampling is built from. None sorts it.
#pragma once
#include "vector.h"

enum { STRETCH = 1024 };  // summed in float; stretches are summed in double

INLINE double stretch_above(const float *weights, int count, float floor) {
    floats sums[4] = {0};
    for (int i = 0; i < count; i += 4 * LANES) EACH(v, 4) {
        floats weight = load_some(weights + i + v * LANES, count - i - v * LANES, 0);
        sums[v] += (floats)(~(weight <= floor) & (ints)weight);
    }
    return sum_of_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

static double weight_above(const float *weights, int count, float floor) {
    double total = 0;
    for (int i = 0; i < count; i += STRETCH) total += stretch_above(weights + i, min(STRETCH, count - i), floor);
    return total;
}

static nx_weighing weigh(const float *logits, int count, float sharpness, float *weights) {
    floats peaks[4];
    EACH(v, 4) peaks[v] = splat(-INFINITY);
    for (int i = 0; i < count; i += 4 * LANES) EACH(v, 4)
        peaks[v] = larger(peaks[v], load_some(logits + i + v * LANES, count - i - v * LANES, -INFINITY));
    float largest = largest_lane(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
    for (int i = 0; i < count; i += LANES)
        store_some(weights + i, count - i, exponential((load_some(logits + i, count - i, 0) - largest) * sharpness));
    return (nx_weighing){largest, weight_above(weights, count, 0)};
}

static int pick(const float *weights, int count, float floor, double distance) {
    int start = 0;  // of the stretch that the distance falls in, or of the last one with any weight
    double passed = 0, before_start = 0;
    for (int i = 0; i < count && passed <= distance; i += STRETCH) {
        double weight = stretch_above(weights + i, min(STRETCH, count - i), floor);
        if (weight > 0) start = i, before_start = passed;
        passed += weight;
    }
    int picked = start;
    passed = before_start;
    for (int i = start; i < min(count, start + STRETCH) && passed <= distance; i++)
        if (weights[i] > floor) passed += weights[picked = i];
    return picked;
}

INLINE bool ranks_below(const float *values, int32_t a, int32_t b) {
    return values[a] < values[b] || (values[a] == values[b] && a > b);
}

// The heap has its lowest-ranked index at the root.
static void sift_down(const float *values, int32_t *heap, int size, int at, int32_t index) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size && ranks_below(values, heap[child + 1], heap[child])) child++;
        if (!ranks_below(values, heap[child], index)) break;
        heap[at] = heap[child];
    }
    heap[at] = index;
}

static void top(const float *values, int count, int wanted, int32_t *heap) {
    for (int at = wanted - 1; at >= 0; at--) sift_down(values, heap, wanted, at, at);
    for (int i = wanted; wanted && i < count; i += LANES) {
        if (!any_lane(load_some(values + i, count - i, -INFINITY) > values[heap[0]])) continue;
        for (int index = i; index < min(count, i + LANES); index++)
            if (values[index] > values[heap[0]]) sift_down(values, heap, wanted, 0, index);
    }
    for (int size = wanted - 1; size > 0; size--) {
        int32_t lowest = heap[0];
        sift_down(values, heap, size, 0, heap[size]);
        heap[size] = lowest;
    }
}
