// The matrices of an Experts op. A work-group finds the pairs that chose its expert, and takes them through
// the loops of a Linear op together. No token's sums depend on its company, so their order doesn't matter.

// A launch's projections are those of expert 0.
typedef struct {
    ulong stride;  // from one expert's address to the next
    uint pairs_a_source_row, unused;
} Stack;

// A copy: unless it optimizes, PoCL shares a kernel's own arguments between work-items.
INLINE Projection of_expert(Projection p, Stack stack, uint expert) {
    Projection own = p;
    own.matrix += expert * stack.stride;
    return own;
}

// Of rows from `first` up to `stop`, each of which has at most one.
INLINE uint find_pairs(global uchar *scratch, Routing routing, uint expert, uint first, uint stop, local uint *pairs,
                       local uint *found) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) *found = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint pair = first * routing.used + get_local_id(0); pair < stop * routing.used; pair += GROUP_SIZE)
        if (CHOSEN_EXPERTS[pair] == expert) pairs[atomic_inc(found)] = pair;
    barrier(CLK_LOCAL_MEM_FENCE);
    return *found;
}

// The second dimension is the expert, or for a lone token, the rank.
GROUP_KERNEL void decode_experts(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Routing routing,
                                 Stack stack, Source source, Projection a, Projection b, Jobs jobs,
                                 local Staged *staged, local float *partial) {
    local float squares[MOST_BATCH];
    local uint pairs[MOST_OUTPUTS], found;
    uint rows = jobs.per_output ? STEP->outputs : STEP->generated;
    uint expert = rows == 1 ? CHOSEN_EXPERTS[get_group_id(1)] : get_group_id(1);
    uint count = find_pairs(scratch, routing, expert, 0, IS_WANTED(expert) ? rows : 0, pairs, &found);
    Cursor cursor = CURSOR(TABLE(weight_table));
    Projection own_a = of_expert(a, stack, expert), own_b = of_expert(b, stack, expert);
    for (uint first = 0; first < count; first += jobs.batch) {
        Tokens tokens = {pairs + first, min(count - first, jobs.batch), stack.pairs_a_source_row};
        decode_jobs(cursor, scratch, source, own_a, own_b, own_b, jobs, tokens, staged, partial, squares);
    }
}

// The second dimension is the prompt's token, or with `by_pairs` its pair.
GROUP_KERNEL void prepare_experts(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Routing routing,
                                  Source source, Input input, uint by_pairs) {
    local Staged staged[1];
    local float squares, exchange[3 * GROUP_SIZE];
    local uint row[1];
    uint index = STEP->generated * (by_pairs ? routing.used : 1) + get_group_id(1);
    if (by_pairs && !IS_WANTED(CHOSEN_EXPERTS[index])) return;
    if (get_local_id(0) == 0) *row = index;
    barrier(CLK_LOCAL_MEM_FENCE);
    Cursor cursor = CURSOR(TABLE(weight_table));
    Tokens token = {row, 1, 1};
    prepare_row(cursor, scratch, source, input, token, staged, &squares, exchange);
}

// A job is a panel's rows. The second dimension is the expert.
GROUP_KERNEL void prefill_experts(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Routing routing,
                                  Stack stack, Input input, Projection a, Projection b) {
    local Slab slab;
    local uint pairs[MOST_TOKENS], found;
    uint job = get_group_id(0), expert = get_group_id(1), rows = IS_WANTED(expert) ? STEP->tokens : 0;
    Cursor cursor = CURSOR(TABLE(weight_table));
    Projection p = of_expert(projection_at(job >= b.first_job, a, b, b), stack, expert);
    for (uint row = STEP->generated; row < rows; row += MOST_TOKENS) {  // only an encoder has more
        uint count = find_pairs(scratch, routing, expert, row, min(row + MOST_TOKENS, rows), pairs, &found);
        for (uint first = 0; first < count; first += PANEL_TOKENS) {
            Tokens tokens = {pairs + first, min(count - first, (uint)PANEL_TOKENS), stack.pairs_a_source_row};
            multiply_panel(cursor, scratch, input, p, (job - p.first_job) * PANEL_ROWS, tokens, &slab);
        }
    }
}
