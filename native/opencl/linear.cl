// The kernels of a Linear op.

// The second dimension counts batches of tokens.
GROUP_KERNEL void decode(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Source source, Projection a,
                         Projection b, Projection c, Jobs jobs, local Staged *staged, local float *partial) {
    local float squares[MOST_BATCH];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint first = get_group_id(1) * jobs.batch;
    Tokens tokens = {first, min((jobs.per_output ? STEP->outputs : STEP->generated) - first, jobs.batch)};
    decode_jobs(cursor, scratch, source, a, b, c, jobs, tokens, staged, partial, squares);
}

// A work-group for each prompt token, in the second dimension.
GROUP_KERNEL void prepare(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Source source, Input input) {
    local Staged staged[1];  // as a lone struct, it crashes the compiler of Mesa 22's rusticl
    local float squares, exchange[3 * GROUP_SIZE];
    Cursor cursor = CURSOR(TABLE(weight_table));
    Tokens token = {STEP->generated + get_group_id(1), 1};
    prepare_row(cursor, scratch, source, input, token, staged, &squares, exchange);
}

// A job is a panel's rows. The second dimension counts panels of tokens.
GROUP_KERNEL void prefill(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Input input, Projection a,
                          Projection b, Projection c) {
    local Slab slab;
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint job = get_group_id(0), first = STEP->generated + get_group_id(1) * PANEL_TOKENS;
    Projection p = projection_at((job >= b.first_job) + (job >= c.first_job), a, b, c);
    Tokens tokens = {first, min(STEP->tokens - first, (uint)PANEL_TOKENS)};
    multiply_panel(cursor, scratch, input, p, (job - p.first_job) * PANEL_ROWS, tokens, &slab);
}
