// The DeltaNet op: `delta_rule`, then `finish_heads`.
//
// A row of a head's state depends on no other, so a work-group takes a few rows, and holds them in registers for the
// whole run. A row has STATE_LANES work-items, each with every eighth float4 of it. The rule is rearranged so that a
// token needs one barrier: S q after the update is decay * S q + change * (k . q).
//
// For generated tokens, `delta_rule` convolves its inputs itself. Many work-groups then read the convolution's
// state, so `finish_heads` writes it.

#define STATE_ROWS (GROUP_SIZE / STATE_LANES)
#define MOST_HEAD_SIZE 256
#define MOST_FOURS (MOST_HEAD_SIZE / 4 / STATE_LANES)  // that a work-item holds
#define EACH_FOUR(i) EACH(i, MOST_FOURS) if (i < op.size / 4 / STATE_LANES)
#define BATCH 8  // tokens whose inputs are brought into local memory at once

typedef struct {
    ulong qkv, alpha, beta, gate, out;
    ulong rates, alpha_bias;
    ulong state;  // within its block: [head][row][column]
    Norm norm;
    uint heads, key_heads, size, grouped;
} DeltaNet;

typedef struct {
    float4 inputs[BATCH][(2 * MOST_HEAD_SIZE + 32) / 4];  // q, k, then the work-group's rows of v
    float4 lengths[BATCH][STATE_LANES];                   // parts of q . q, k . k and k . q
    float4 factors[BATCH];                                // of q and of k, then k . q
    float2 gates[BATCH];                                  // decay and strength
    float2 products[2][GROUP_SIZE];                       // parts of S k and S q, for even tokens and odd
} Batch;

INLINE global float *qkv_row(global uchar *scratch, DeltaNet op, uint row) {
    return ROW(op.qkv, (2 * op.key_heads + op.heads) * op.size, row);
}

INLINE uint value_column(DeltaNet op, uint head) { return (2 * op.key_heads + head) * op.size; }

ROUTINE float2 gates_of(Cursor cursor, global uchar *scratch, DeltaNet op, uint row, uint head) {
    float alpha = ROW(op.alpha, op.heads, row)[head] + vector_element(&cursor, op.alpha_bias, head);
    float softplus = alpha > 20.0f ? alpha : log1p(exp(alpha));
    return (float2)(exp(vector_element(&cursor, op.rates, head) * softplus),
                    times_sigmoid(1.0f, ROW(op.beta, op.heads, row)[head]));
}

// Its `factors` may be read after the caller's next barrier.
INLINE void load_batch(local Batch *batch, Cursor cursor, global uchar *scratch, DeltaNet op, Convolution convolution,
                       Run run, uint first, uint tokens, uint head, uint first_state_row) {
    uint row = run.first_row + first, from_last = GROUP_SIZE - 1 - get_local_id(0);
    if (from_last < tokens) batch->gates[from_last] = gates_of(cursor, scratch, op, row + from_last, head);
    TASKS(2 * op.size + STATE_ROWS) {
        uint side = task / op.size, column = task % op.size;
        column += side < 2 ? (side * op.key_heads + head % op.key_heads) * op.size
                           : value_column(op, head) + first_state_row;
        if (convolution.taps) {
            Taps weights = weights_of(cursor, convolution, column);
            Taps inputs = inputs_before(cursor, scratch, convolution, run, first, column);
#pragma unroll 1
            for (uint t = 0; t < tokens; t++)
                ((local float *)batch->inputs[t])[task] =
                    convolved(scratch, convolution, &weights, &inputs, row + t, column);
        } else {
            EACH(t, BATCH)
                ((local float *)batch->inputs[t])[task] = qkv_row(scratch, op, row + min(t, tokens - 1))[column];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    TASKS(tokens * STATE_LANES) {
        local const float4 *q = batch->inputs[task / STATE_LANES], *k = q + op.size / 4;
        float4 qq = 0.0f, kk = 0.0f, kq = 0.0f;
#pragma unroll 1
        for (uint i = task % STATE_LANES; i < op.size / 4; i += STATE_LANES)
            qq = fma(q[i], q[i], qq), kk = fma(k[i], k[i], kk), kq = fma(k[i], q[i], kq);
        batch->lengths[task / STATE_LANES][task % STATE_LANES] =
            (float4)(sum_of_4(qq), sum_of_4(kk), sum_of_4(kq), 0.0f);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    TASKS(tokens) {
        float4 sums = 0.0f;
        EACH(lane, STATE_LANES) sums += batch->lengths[task][lane];
        batch->factors[task] = (float4)(1.0f / sqrt((sums.x + op.norm.eps) * op.size),
                                        1.0f / sqrt(sums.y + op.norm.eps), sums.z, 0.0f);
    }
}

// Work-groups are [run][head][rows of its state]. S q takes the place of v.
GROUP_KERNEL void delta_rule(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, DeltaNet op,
                             Convolution convolution) {
    local Batch batch[1];
    Cursor cursor = CURSOR(TABLE(weight_table));
    Run run = run_at(scratch, get_group_id(1));
    uint item = get_local_id(0), lane = item % STATE_LANES, slot = item / STATE_LANES;
    uint head = get_group_id(0) * STATE_ROWS / op.size, first_state_row = get_group_id(0) * STATE_ROWS % op.size;
    ulong mine = op.state + 4 * (ulong)(head * op.size + first_state_row + slot) * op.size + 16 * lane;

    Cursor kept = under(cursor, run.state_table);
    float4 state[MOST_FOURS];
    EACH(i, MOST_FOURS) state[i] = 0.0f;
    if (!run.fresh) EACH_FOUR(i) state[i] = *(global const float4 *)locate(&kept, mine + 16 * STATE_LANES * i);

    for (uint first = 0; first < run.tokens; first += BATCH) {
        uint tokens = min(run.tokens - first, (uint)BATCH);
        load_batch(batch, cursor, scratch, op, convolution, run, first, tokens, head, first_state_row);
        for (uint t = 0; t < tokens; t++) {
            local const float4 *q = batch->inputs[t] + lane, *k = q + op.size / 4;
            float4 by_k = 0.0f, by_q = 0.0f;
            EACH_FOUR(i) {
                by_k = fma(state[i], k[STATE_LANES * i], by_k);
                by_q = fma(state[i], q[STATE_LANES * i], by_q);
            }
            batch->products[t % 2][item] = (float2)(sum_of_4(by_k), sum_of_4(by_q));
            barrier(CLK_LOCAL_MEM_FENCE);

            float2 products = 0.0f, gates = batch->gates[t];
            EACH(i, STATE_LANES) products += batch->products[t % 2][item - lane + i];
            float4 factors = batch->factors[t];
            float v = ((local const float *)batch->inputs[t])[2 * op.size + slot];
            float change = gates.y * (v - gates.x * factors.y * products.x) * factors.y;
            EACH_FOUR(i) state[i] = fma(k[STATE_LANES * i], (float4)(change), state[i] * gates.x);
            if (lane == 0)
                qkv_row(scratch, op, run.first_row + first + t)[value_column(op, head) + first_state_row + slot] =
                    fma(change, factors.z, gates.x * products.y) * factors.x;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    kept = under(cursor, run.next_state_table);
    EACH_FOUR(i) *(global float4 *)locate(&kept, mine + 16 * STATE_LANES * i) = state[i];
}

// The head whose output lies at this column.
ROUTINE uint head_at(DeltaNet op, uint column) {
    uint place = column / op.size, sharing = op.heads / op.key_heads;
    return op.grouped ? place / sharing + place % sharing * op.key_heads : place;
}

// Norms and gates each head, and if a Rotate comes next, does that too. Work-groups are [token][segment of whole
// heads], and after the segments, [run][columns of the convolution]. `segment` has room for a quarter as much again.
GROUP_KERNEL void finish_heads(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, DeltaNet op,
                               Convolution convolution, Rotation rotation, local float4 *segment) {
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint row = get_group_id(1), width = op.heads * op.size, segments = divide_up(width, rotation.segment);
    bool finishes = get_group_id(0) < segments;
    uint kept_column = get_global_id(0) - segments * GROUP_SIZE;
    if (!finishes && row < STEP->generated_runs && kept_column < convolution.source.columns)
        keep_inputs(cursor, scratch, convolution, run_at(scratch, row), kept_column);

    uint first = finishes ? get_group_id(0) * rotation.segment : width;
    uint fours = min(width - first, rotation.segment) / 4;
    local float *squares = (local float *)(segment + rotation.segment / 4);
    TASKS(fours) {
        uint column = first + 4 * task;
        global const float *values = qkv_row(scratch, op, row) + value_column(op, head_at(op, column));
        float4 x = segment[task] = *(global const float4 *)(values + column % op.size);
        squares[task] = sum_of_4(x * x);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    TASKS(fours) {
        uint column = first + 4 * task, dimension = column % op.size;
        float4 gate = *(global const float4 *)(ROW(op.gate, width, row) + head_at(op, column) * op.size + dimension);
        float4 sum = 0.0f, weights = *(global const float4 *)locate(&cursor, op.norm.weight + 4 * dimension);
        for (uint i = 0; i < op.size / 16; i++) sum += ((local const float4 *)(squares + task - dimension / 4))[i];
        float4 x = segment[task] * inverse_rms(sum_of_4(sum), op.size, op.norm) * weights * times_sigmoids(gate, gate);
        *(global float4 *)(ROW(op.out, width, row) + column) = x;
        if (rotation.block) segment[task] = begin_rotation(scratch, rotation, column, x);
    }
    end_rotation(rotation, segment, rotation.block ? fours : 0, ROW(rotation.out, width, row) + first);
}
