// Sums over a row. Each has SUM_LANES interleaved parts, so its order is the same for work-groups of any size.

#define SUM_LANES 256

// Every work-item gets it. `lanes` is in use until the next barrier.
INLINE float sum_of_all(local float *lanes) {
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    uint item = get_local_id(0);
    if (item < 16) {
        float sum = 0.0f;
        EACH(i, SUM_LANES / 16) sum += lanes[16 * i + item];
        lanes[item] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 sum = 0.0f;
    EACH(i, 4) sum += vload4(i, lanes);
    return sum_of_4(sum);
}

// The factor of a row's norm, or 1 without one. Once it has returned, the row may be overwritten.
INLINE float row_factor(global uchar *scratch, Source source, uint row, local float *lanes) {
    uint columns = source.norm.weight == ABSENT ? 0 : source.columns;
    TASKS(SUM_LANES) {
        float4 squares = 0.0f;
        if (source.gate == ABSENT && !source.ragged) {
            global const float4 *values = (global const float4 *)ROW(source.value, source.value_stride, row);
#pragma unroll 4
            for (uint i = task; i < columns / 4; i += SUM_LANES) squares = fma(values[i], values[i], squares);
        } else {
#pragma unroll 1
            for (uint i = task; i < columns; i += SUM_LANES) {
                float x = source_at(scratch, source, row, i);
                squares.x = fma(x, x, squares.x);
            }
        }
        lanes[task] = sum_of_4(squares);
    }
    float squares = sum_of_all(lanes);
    return columns ? inverse_rms(squares, columns, source.norm) : 1.0f;
}
