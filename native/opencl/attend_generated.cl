// An Attention op for generated tokens: `attend_generated`, then `combine` if a context has more than one tile.

// Work-groups are [run][part][KV head], and the tiles are dealt to the parts in turn. A tile
// thus has one work-group whatever the length of the context, which can store its new KV and read it back.
GROUP_KERNEL void attend_generated(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Attention op,
                                   local float4 *room) {
    Cursor weights = CURSOR(TABLE(weight_table));
    Work work = work_of(scratch, op, get_group_id(1), room);
    uint tokens = work.tokens, tasks = op.kv.head_size / 2;
    work.part = get_group_id(0) / op.kv.heads;
    TASKS(op.k == ABSENT ? 0 : tokens * tasks) {
        uint token = task / tasks;
        if ((work.first_position + token) / TILE % op.most_parts == work.part)
            store_task(weights, scratch, op, work.first_row + token, work.kv_head, task % tasks);
    }
    // Tokens before the part's first tile have nothing in it.
    uint skipped = max(work.part * TILE, work.first_position) - work.first_position;
    for (work.first = skipped * op.sharing; work.first < tokens * op.sharing; work.first += 4 * op.quads) {
        work.count = min(tokens * op.sharing - work.first, 4 * op.quads);
        attend(weights, scratch, op, work);
    }
}

// A work-item for each four dimensions of a generated token, which the second dimension counts.
GROUP_KERNEL void combine(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Attention op) {
    uint fours = op.kv.head_size / 4, head = get_global_id(0) / fours, four = get_global_id(0) % fours;
    uint row = get_group_id(1), position = TOKEN(op.per_output ? TOKEN(row)->output_row : row)->position;
    if (head >= op.kv.heads * op.sharing || position < TILE) return;
    // Those of the tiles that it sees, or of as many of them as there are parts.
    uint first = first_seen(op.kv, position) / TILE, parts = min(position / TILE + 1 - first, op.most_parts);
    first %= op.most_parts;
#define PART(i) part_at(scratch, op, row, head, first + (i) - (first + (i) < op.most_parts ? 0 : op.most_parts))
    float highest = -INFINITY, total = 0.0f;
#pragma unroll 8
    for (uint part = 0; part < parts; part++) highest = fmax(highest, PART(part)[fours].x);
    float4 sum = 0.0f;
#pragma unroll 4
    for (uint part = 0; part < parts; part++) {
        global const float4 *kept = PART(part);
        float fade = exp(kept[fours].x - highest);
        total = fma(kept[fours].y, fade, total);
        sum = fma(kept[four], (float4)(fade), sum);
    }
    deliver(scratch, op, row, head, four, sum / total);
}
