// The Convolution op. Its state is [age][column]: the inputs of the last tokens, the newest first.

#define MOST_TAPS 8

typedef struct {
    Source source;
    ulong weights, out;
    ulong state;  // within its block
    uint taps;    // 0 if there is no convolution
    uint silu;
} Convolution;

typedef struct {
    uint first_row, tokens;
    bool fresh;  // it begins its sequence, so its state is zeros
    global const uint *state_table, *next_state_table;
} Run;

INLINE Run run_at(global uchar *scratch, uint index) {
    uint row = TOKEN(index)->run_row;
    global const Token *first = TOKEN(row);
    return (Run){row, TOKEN(index)->run_tokens, first->position == 0, TABLE(first->state_table),
                 TABLE(first->next_state_table)};
}

// One column's inputs, or its weights, by age.
typedef struct { float of[MOST_TAPS]; } Taps;

INLINE void push(Taps *inputs, float x) {
    EACH(i, MOST_TAPS - 1) inputs->of[MOST_TAPS - 1 - i] = inputs->of[MOST_TAPS - 2 - i];
    inputs->of[0] = x;
}

INLINE global float *kept_input(Cursor *state, Convolution op, uint age, uint column) {
    return (global float *)locate(state, op.state + 4 * (age * op.source.columns + column));
}

// Those that come before the run's token `first`.
ROUTINE Taps inputs_before(Cursor arena, global uchar *scratch, Convolution op, Run run, uint first, uint column) {
    Cursor state = under(arena, run.state_table);
    Taps inputs;
    EACH(age, MOST_TAPS) inputs.of[age] = 0.0f;
    if (!run.fresh && first + 1 < op.taps)
        EACH(age, MOST_TAPS - 1) if (age + 1 < op.taps) inputs.of[age] = *kept_input(&state, op, age, column);
#pragma unroll 1
    for (uint t = max(first + 1, op.taps) - op.taps; t < first; t++)
        push(&inputs, source_at(scratch, op.source, run.first_row + t, column));
    return inputs;
}

ROUTINE Taps weights_of(Cursor cursor, Convolution op, uint column) {
    Taps weights;
    EACH(age, MOST_TAPS)
        weights.of[age] = age < op.taps ? vector_element(&cursor, op.weights, (column + 1) * op.taps - 1 - age) : 0.0f;
    return weights;
}

// Takes in a row. A weight of zero would not hide an older NaN.
ROUTINE float convolved(global uchar *scratch, Convolution op, const Taps *weights, Taps *inputs, uint row,
                        uint column) {
    push(inputs, source_at(scratch, op.source, row, column));
    float sum = 0.0f;
    EACH(age, MOST_TAPS) sum = age < op.taps ? fma(weights->of[age], inputs->of[age], sum) : sum;
    return op.silu ? times_sigmoid(sum, sum) : sum;
}

// Nothing that runs at the same time may still need this column of the old state.
ROUTINE void keep_inputs(Cursor arena, global uchar *scratch, Convolution op, Run run, uint column) {
    Taps inputs = inputs_before(arena, scratch, op, run, run.tokens, column);
    Cursor state = under(arena, run.next_state_table);
    EACH(age, MOST_TAPS - 1) if (age + 1 < op.taps) *kept_input(&state, op, age, column) = inputs.of[age];
}

// Work-groups are [run][stretch of its tokens][columns]. Only the first stretch reads the state, so it writes it too.
GROUP_KERNEL void convolve(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Convolution op) {
    Cursor cursor = CURSOR(TABLE(weight_table));
    Run run = run_at(scratch, get_group_id(1));
    uint width = op.source.columns, padded = round_up(width, GROUP_SIZE);
    uint column = get_global_id(0) % padded, first = get_global_id(0) / padded * CONVOLVED_TOKENS;
    if (column >= width || first >= run.tokens) return;
    Taps weights = weights_of(cursor, op, column), inputs = inputs_before(cursor, scratch, op, run, first, column);
#pragma unroll 1
    for (uint row = run.first_row + first; row < run.first_row + min(first + CONVOLVED_TOKENS, run.tokens); row++)
        ROW(op.out, width, row)[column] = convolved(scratch, op, &weights, &inputs, row, column);
    if (first == 0) keep_inputs(cursor, scratch, op, run, column);
}
