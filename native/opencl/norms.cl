// The Evaluate, Select and LayerNorm ops.

typedef struct {
    ulong out, row_gate;
    uint out_stride, accumulate;
    uint selects;  // the source has a row for every token, and `out` for every output
    float factor, cap;
    uint unused;
} Evaluation;

// The second dimension is the row. Each work-group sums the row's squares for itself, and writes a share of it.
GROUP_KERNEL void evaluate(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Source source, Evaluation op) {
    local float lanes[SUM_LANES];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint row = get_group_id(1), source_row = op.selects ? TOKEN(row)->output_row : row;
    float factor = row_factor(scratch, source, source_row, lanes);
    if (op.row_gate != ABSENT) factor = times_sigmoid(factor, *ROW(op.row_gate, 1, row));
    global float *out = ROW(op.out, op.out_stride, row);
#pragma unroll 1
    for (uint i = get_global_id(0); i < source.columns; i += get_global_size(0)) {
        float x = source_at(scratch, source, source_row, i) * factor;
        if (source.norm.weight != ABSENT) x *= vector_element(&cursor, source.norm.weight, i);
        x = (op.accumulate ? out[i] + x : x) * op.factor;
        out[i] = op.cap != 0.0f ? op.cap * tanh(x / op.cap) : x;
    }
}

// A work-group for each token, in the second dimension.
GROUP_KERNEL void layer_norm(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, ulong value, uint width,
                             Norm norm, ulong bias) {
    local float sums[SUM_LANES], squares[SUM_LANES];
    Cursor weights = CURSOR(TABLE(weight_table)), biases = weights;
    global float *x = ROW(value, width, get_group_id(1));
    TASKS(SUM_LANES) {
        float sum = 0.0f;
        for (uint i = task; i < width; i += SUM_LANES) sum += x[i];
        sums[task] = sum;
    }
    float mean = sum_of_all(sums) / width;
    TASKS(SUM_LANES) {
        float sum = 0.0f;
        for (uint i = task; i < width; i += SUM_LANES) sum += (x[i] - mean) * (x[i] - mean);
        squares[task] = sum;
    }
    float factor = inverse_rms(sum_of_all(squares), width, norm);
    TASKS(width)
        x[task] = (x[task] - mean) * factor * vector_element(&weights, norm.weight, task) +
                  vector_element(&biases, bias, task);
}
