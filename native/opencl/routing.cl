// The two ends of an Experts op. The second dimension is the row.

// Ordered as the floats are, with both zeros equal and NaN above all.
INLINE uint order_of(float logit) {
    uint bits = as_uint(logit), magnitude = bits & 0x7fffffffu;
    if (magnitude > 0x7f800000u) return UINT_MAX;
    return bits >> 31 ? 0x80000000u - magnitude : 0x80000000u + magnitude;
}

// Each expert counts those that beat it, which is its rank. All are wanted until the host says otherwise.
GROUP_KERNEL void choose_experts(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Routing routing,
                                 ulong logits, ulong scales) {
    local uint orders[MOST_EXPERTS], experts[MOST_USED];
    local float powers[MOST_USED];
    uint item = get_local_id(0), row = get_group_id(1);
    global const float *logit = ROW(logits, routing.count, row);
    for (uint e = item; e < routing.count; e += GROUP_SIZE) orders[e] = order_of(logit[e]);
    if (row == 0 && item < MOST_EXPERTS / 32) WANTED_WORDS[item] = UINT_MAX;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint e = item; e < routing.count; e += GROUP_SIZE) {
        uint own = orders[e], rank = 0;
        for (uint other = 0; other < routing.count; other++)
            rank += other < e ? orders[other] >= own : orders[other] > own;
        if (rank < routing.used) experts[rank] = e;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (item < routing.used) powers[item] = exp(logit[experts[item]] - logit[experts[0]]);
    barrier(CLK_LOCAL_MEM_FENCE);

    if (item >= routing.used) return;
    Cursor cursor = CURSOR(TABLE(weight_table));
    float sum = 0.0f, scale = scales == ABSENT ? 1.0f : vector_element(&cursor, scales, experts[item]);
    for (uint rank = 0; rank < routing.used; rank++) sum += powers[rank];
    CHOSEN_EXPERTS[row * routing.used + item] = experts[item];
    ROW(routing.weights, routing.used, row)[item] = powers[item] / sum * scale;
}

// A work-item a column.
GROUP_KERNEL void mix_experts(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Routing routing,
                              ulong results, ulong out, uint width, uint accumulate) {
    uint column = get_global_id(0), row = get_group_id(1);
    if (column >= width) return;
    float sum = 0.0f;
    for (uint pair = row * routing.used; pair < (row + 1) * routing.used; pair++)
        sum = fma(*ROW(routing.weights, 1, pair), ROW(results, width, pair)[column], sum);
    global float *to = ROW(out, width, row) + column;
    *to = accumulate ? *to + sum : sum;
}
