// A whole Linear op in one launch, for generated tokens and for the rows of a per-output buffer.
//
// There are only a few work-groups for each compute unit. Each stages a chunk of the input once, for a batch of
// tokens, and then takes many tiles through it. A row's strips are summed in LANES interleaved sums, and those
// in a fixed order, whatever the size of the work-group or of the batch.

#define CHUNK_STRIPS (CHUNK_COLUMNS / STRIP_COLUMNS)

// A job is a tile. If `gated`, jobs alternate between the tiles of a gate `a` and of its value `b`, and only
// activation(a) * b is written.
typedef struct {
    uint count, each;  // in the launch, and for a work-group
    uint gated, activation;
    uint batch;  // at most ITEM_LANES tokens
    uint per_output;
} Jobs;

ROUTINE Projection job_at(uint job, Jobs jobs, Projection a, Projection b, Projection c, uint *row) {
    Projection p = projection_at(jobs.gated ? job % 2 : (job >= b.first_job) + (job >= c.first_job), a, b, c);
    *row = (jobs.gated ? job / 2 : job - p.first_job) * TILE_ROWS + get_local_id(0) % TILE_ROWS;
    return p;
}

ROUTINE Row job_row(const Reader *reader, uint job, Jobs jobs, Projection a, Projection b, Projection c) {
    uint row;
    ulong matrix = job_at(job, jobs, a, b, c, &row).matrix;
    return row_of(reader, matrix, row);
}

// Unpacks a strip once for all the tokens. `strip` counts from the start of the chunk.
ROUTINE void multiply_strip(const Strip *packed, uint strip, local const Staged *staged, uint tokens,
                            local float *lanes) {
    Weights w[STRIP_GROUPS];
    EACH(g, STRIP_GROUPS) unpack(packed, strip, g, &w[g]);
#pragma unroll 1
    for (uint t = 0; t < tokens; t++) {
        local float *lane = lanes + (t * LANES + strip % LANES) * TILE_ROWS;
        float total = strip < LANES ? 0.0f : *lane;
        EACH(g, STRIP_GROUPS) {
            uint group = strip * STRIP_GROUPS + g;
            local const Summary *summary = staged[t].summaries + group;
            Sum sum = start_group(summary);
            EACH(i, GROUP_WORDS) sum = add_word(sum, w[g].words[i], staged[t].words[group * GROUP_WORDS + i]);
            total = add_group(total, sum, w[g].scale, w[g].minimum, summary);
        }
        *lane = total;
    }
}

ROUTINE float sum_of_lanes(local const float *lanes, uint strips) {
    float4 sum = 0.0f;
#define LANE(i) (i < strips ? lanes[(i) * TILE_ROWS] : 0.0f)
#pragma unroll
    for (uint i = 0; i < LANES; i += 4) sum += (float4)(LANE(i), LANE(i + 1), LANE(i + 2), LANE(i + 3));
    return sum_of_4(sum);
}

// `staged` has room for a batch. `partial` is [token][lane][row of the tile], and is lent to `stage` in between.
INLINE void decode_jobs(Cursor cursor, global uchar *scratch, Source source, Projection a, Projection b, Projection c,
                        Jobs jobs, Tokens tokens, local Staged *staged, local float *partial, local float *squares) {
    uint slot = get_local_id(0) % TILE_ROWS, lane = get_local_id(0) / TILE_ROWS;
    uint first_job = get_group_id(0) * jobs.each, stop_job = min(first_job + jobs.each, jobs.count);
    Reader reader = {cursor, cursor, divide_up(source.columns, BLOCK_COLUMNS)};

    for (uint column = 0; column < source.columns; column += CHUNK_COLUMNS) {
        uint first_strip = column / STRIP_COLUMNS;
        uint strips = min(divide_up(source.columns - column, STRIP_COLUMNS), (uint)CHUNK_STRIPS);
        // Loads run one strip ahead of the arithmetic: through the staging, and from one tile into the next.
        Row row = job_row(&reader, first_job, jobs, a, b, c);
        Strip next = {0};
        if (lane < strips) fetch(&reader, row, first_strip + lane, &next);
        stage(cursor, scratch, source, tokens, column, staged, squares, partial);

        float gate = 0.0f;
        for (uint job = first_job; job < stop_job; job++) {
            Row following = job_row(&reader, job + 1, jobs, a, b, c);
#pragma unroll 1
            for (uint strip = lane; strip < strips; strip += ITEM_LANES) {
                Strip packed = next;
                bool more = strip + ITEM_LANES < strips;
                if (more || job + 1 < stop_job) {
                    Row ahead = {more ? row.tile : following.tile, slot};
                    fetch(&reader, ahead, first_strip + (more ? strip + ITEM_LANES : lane), &next);
                }
                multiply_strip(&packed, strip, staged, tokens.count, partial + slot);
            }
            row = following;
            barrier(CLK_LOCAL_MEM_FENCE);

            // From here to the end of the job, a lane stands for a token.
            float sum = 0.0f, factor = 0.0f;
            bool last_chunk = column + CHUNK_COLUMNS >= source.columns;
            if (lane < tokens.count) {
                sum = sum_of_lanes(partial + lane * LANES * TILE_ROWS + slot, strips);
                factor = norm_factor(source, squares + lane);
            }
            barrier(CLK_LOCAL_MEM_FENCE);

            uint matrix_row;
            Projection p = job_at(job, jobs, a, b, c, &matrix_row);
            if (lane < tokens.count && matrix_row < p.rows) {
                uint token = out_row(tokens, lane);
                global float *carry = ROW(p.carry, p.out_width, token) + matrix_row;
                if (column) sum += *carry;
                if (last_chunk) {
                    float2 affine = affine_of(cursor, p, matrix_row);
                    sum = sum * factor * affine.x + affine.y;
                    if (jobs.gated && job % 2 == 0) gate = activated(sum, jobs.activation);
                    else deliver(scratch, p, token, matrix_row, jobs.gated ? gate * sum : sum);
                } else {
                    *carry = sum;
                }
            }
        }
    }
}
