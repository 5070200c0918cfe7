// The Rotate op, and generated tokens' products with narrow float matrices. The two often read the same normed row,
// and then share a launch.

// One or two matrices with so few rows that `decode` would leave most of a GPU idle. Their rows are numbered on.
typedef struct {
    ulong first_matrix, second_matrix, first_out, second_out;
    uint first_rows, second_rows;
    uint element_bytes, bfloat;
    uint per_output, unused;
} Narrow;

// A lane's part of a row's product with the source, before the norm's factor. The matrix lies in tiles.
ROUTINE float narrow_lane(Cursor cursor, global uchar *scratch, Source source, Narrow op, uint row, uint matrix_row,
                          uint lane) {
    bool second = matrix_row >= op.first_rows;
    matrix_row -= second ? op.first_rows : 0;
    uint slot = matrix_row % TILE_ROWS;
    ulong tile = (second ? op.second_matrix : op.first_matrix) +
                 (ulong)(matrix_row - slot) * source.columns * op.element_bytes;
    global const float4 *values = (global const float4 *)ROW(source.value, source.value_stride, row);
    Cursor norms = cursor;
    float4 sum = 0.0f;
#pragma unroll 2
    for (uint i = lane; i < source.columns / 4; i += SUM_LANES) {
        uint at = 4 * i * op.element_bytes;
        global const uchar *from = locate(&cursor, tile + (at / 16 * TILE_ROWS + slot) * 16 + at % 16);
        float4 weights = op.element_bytes == 4 ? *(global const float4 *)from
                         : op.bfloat           ? from_4_bfloats(*(global const uint2 *)from)
                                               : from_4_halves(*(global const uint2 *)from);
        sum = fma(weights, values[i] * *(global const float4 *)locate(&norms, source.norm.weight + 16 * i), sum);
    }
    return sum_of_4(sum);
}

// Work-groups are [row][the rotation's segments, then the matrices' rows].
GROUP_KERNEL void rotate_rows(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, Source source,
                              Rotation rotation, Narrow narrow, local float4 *segment) {
    local float lanes[SUM_LANES], products[SUM_LANES];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint row = get_group_id(1), segments = rotation.block ? divide_up(source.columns, rotation.segment) : 0;
    uint first = min((uint)get_group_id(0), segments) * rotation.segment, matrix_row = get_group_id(0) - segments;
    bool rotates = get_group_id(0) < segments;
    if (!rotates && !narrow.per_output && row >= STEP->generated) return;

    TASKS(SUM_LANES)
        products[task] = rotates ? 0.0f : narrow_lane(cursor, scratch, source, narrow, row, matrix_row, task);
    float factor = row_factor(scratch, source, row, lanes), product = sum_of_all(products);
    if (!rotates && get_local_id(0) == 0) {
        product *= factor;
        if (matrix_row < narrow.first_rows) ROW(narrow.first_out, narrow.first_rows, row)[matrix_row] = product;
        else ROW(narrow.second_out, narrow.second_rows, row)[matrix_row - narrow.first_rows] = product;
    }

    uint fours = rotates ? min(source.columns - first, rotation.segment) / 4 : 0;
    TASKS(fours) {
        uint column = first + 4 * task;
        float4 x = value_quarter(scratch, source, row, column);
        if (source.gate != ABSENT) x *= gate_quarter(scratch, source, row, column);
        if (source.norm.weight != ABSENT)
            x *= factor * *(global const float4 *)locate(&cursor, source.norm.weight + 4 * column);
        segment[task] = begin_rotation(scratch, rotation, column, x);
    }
    end_rotation(rotation, segment, fours, ROW(rotation.out, source.columns, row) + first);
}
