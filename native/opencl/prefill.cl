// A Linear op for prompt tokens: `prepare` computes its source once, and `prefill` multiplies.

// Where `prepare` leaves the source: for each token, its chunks' words and summaries end to end, and its factor.
typedef struct {
    ulong words, summaries, factors;
    uint columns, groups;  // the groups are padded to a whole SPAN
} Input;

#define INPUT_WORDS(row) ((global uint4 *)(scratch + input.words) + (row) * input.groups * GROUP_WORDS)
#define INPUT_SUMMARIES(row) ((global Summary *)(scratch + input.summaries) + (row) * input.groups)

// Of one token. `exchange` has three words for each work-item.
INLINE void prepare_row(Cursor cursor, global uchar *scratch, Source source, Input input, Tokens token,
                        local Staged *staged, local float *squares, local float *exchange) {
    uint item = get_local_id(0), row = source_row(token, 0);
    for (uint first = 0; first < input.groups; first += CHUNK_GROUPS) {
        stage(cursor, scratch, source, token, first * GROUP_COLUMNS, staged, squares, exchange);
        uint groups = min(input.groups - first, (uint)CHUNK_GROUPS);
        for (uint i = item; i < groups * GROUP_WORDS; i += GROUP_SIZE)
            INPUT_WORDS(row)[first * GROUP_WORDS + i] = staged->words[i];
#ifndef FLOAT_WEIGHTS
        for (uint i = item; i < groups; i += GROUP_SIZE) INPUT_SUMMARIES(row)[first + i] = staged->summaries[i];
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (item == 0) *ROW(input.factors, 1, row) = norm_factor(source, squares);
}

// A work-group takes a panel of PANEL_ROWS rows and PANEL_TOKENS tokens, and a work-item ITEM_ROWS by ITEM_TOKENS
// of that. Both sides pass through local memory a slab at a time, the weights unpacked.
#define ITEM_ROWS (PANEL_ROWS / TILE_ROWS)
#define PANEL_TOKENS (ITEM_LANES * ITEM_TOKENS)
#define SLAB_WORDS 8
#define SLAB_GROUPS (SLAB_WORDS / GROUP_WORDS)
#define SLAB_STRIPS ((SLAB_GROUPS + STRIP_GROUPS - 1) / STRIP_GROUPS)

// Neighbouring work-items read neighbouring rows and the same token, so no two reads meet in a bank.
typedef struct {
    uint4 weights[SLAB_WORDS][PANEL_ROWS], inputs[PANEL_TOKENS][SLAB_WORDS];
    Summary summaries[PANEL_TOKENS][SLAB_GROUPS];
    float scales[SLAB_GROUPS][PANEL_ROWS], minimums[SLAB_GROUPS][PANEL_ROWS];
} Slab;

// Past the matrix's edges, its last row and its last strip stand in: the one is dropped, the other meets zeros.
INLINE void load_weights(local Slab *slab, Reader *reader, Projection p, uint first_row, uint first_group,
                         uint columns) {
    for (uint task = get_local_id(0); task < SLAB_STRIPS * PANEL_ROWS; task += GROUP_SIZE) {
        uint row = task % PANEL_ROWS, strip = first_group / STRIP_GROUPS + task / PANEL_ROWS;
        Strip packed = {0};
        fetch(reader, row_of(reader, p.matrix, min(first_row + row, p.rows - 1)),
              min(strip, (columns - 1) / STRIP_COLUMNS), &packed);
        EACH(g, STRIP_GROUPS) {
            uint group = strip * STRIP_GROUPS + g - first_group;
            if (STRIP_GROUPS > SLAB_GROUPS && group >= SLAB_GROUPS) continue;
            Weights w;
            unpack(&packed, strip, g, &w);
            EACH(i, GROUP_WORDS) slab->weights[group * GROUP_WORDS + i][row] = w.words[i];
#ifndef FLOAT_WEIGHTS
            slab->scales[group][row] = w.scale;
#endif
#ifdef HAS_MINIMUM
            slab->minimums[group][row] = w.minimum;
#endif
        }
    }
}

INLINE void load_inputs(local Slab *slab, global uchar *scratch, Input input, Tokens tokens, uint first_group) {
    uint padded = round_up(tokens.count, ITEM_TOKENS);
    for (uint task = get_local_id(0); task < padded * SLAB_WORDS; task += GROUP_SIZE) {
        uint token = task / SLAB_WORDS, i = task % SLAB_WORDS, row = source_row(tokens, min(token, tokens.count - 1));
        slab->inputs[token][i] = INPUT_WORDS(row)[first_group * GROUP_WORDS + i];
#ifndef FLOAT_WEIGHTS
        if (i < SLAB_GROUPS) slab->summaries[token][i] = INPUT_SUMMARIES(row)[first_group + i];
#endif
    }
}

#define EACH_RESULT EACH(t, ITEM_TOKENS) EACH(r, ITEM_ROWS)

// A slab is summed by itself first, which keeps the rounding of a long row small.
INLINE void multiply_slab(local const Slab *slab, uint slot, uint token, float totals[ITEM_TOKENS][ITEM_ROWS]) {
    float products[ITEM_TOKENS][ITEM_ROWS];
    EACH_RESULT products[t][r] = 0.0f;
#pragma unroll 1
    for (uint g = 0; g < SLAB_GROUPS; g++) {
        Sum sums[ITEM_TOKENS][ITEM_ROWS];
        EACH_RESULT sums[t][r] = start_group(&slab->summaries[token + t][g]);
#pragma unroll 1
        for (uint i = g * GROUP_WORDS; i < (g + 1) * GROUP_WORDS; i++) {
            uint4 weights[ITEM_ROWS], inputs[ITEM_TOKENS];
            EACH(r, ITEM_ROWS) weights[r] = slab->weights[i][r * TILE_ROWS + slot];
            EACH(t, ITEM_TOKENS) inputs[t] = slab->inputs[token + t][i];
            EACH_RESULT sums[t][r] = add_word(sums[t][r], weights[r], inputs[t]);
        }
        EACH_RESULT products[t][r] = add_group(products[t][r], sums[t][r], slab->scales[g][r * TILE_ROWS + slot],
                                               slab->minimums[g][r * TILE_ROWS + slot], &slab->summaries[token + t][g]);
    }
    EACH_RESULT totals[t][r] += products[t][r];
}

INLINE void multiply_panel(Cursor cursor, global uchar *scratch, Input input, Projection p, uint first_row,
                           Tokens tokens, local Slab *slab) {
    uint slot = get_local_id(0) % TILE_ROWS, token = get_local_id(0) / TILE_ROWS * ITEM_TOKENS;
    Reader reader = {cursor, cursor, divide_up(input.columns, BLOCK_COLUMNS)};

    float totals[ITEM_TOKENS][ITEM_ROWS];
    EACH_RESULT totals[t][r] = 0.0f;
    for (uint group = 0; group * GROUP_COLUMNS < input.columns; group += SLAB_GROUPS) {
        load_weights(slab, &reader, p, first_row, group, input.columns);
        load_inputs(slab, scratch, input, tokens, group);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (token < tokens.count) multiply_slab(slab, slot, token, totals);
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH(r, ITEM_ROWS) {
        uint row = first_row + r * TILE_ROWS + slot;
        if (row >= p.rows || token >= tokens.count) continue;
        float2 affine = affine_of(cursor, p, row);
        EACH(t, ITEM_TOKENS) {
            if (token + t >= tokens.count) continue;
            float factor = *ROW(input.factors, 1, source_row(tokens, token + t));
            deliver(scratch, p, out_row(tokens, token + t), row, totals[t][r] * factor * affine.x + affine.y);
        }
    }
}
