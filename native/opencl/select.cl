// A work-group for each output, in the second dimension.
GROUP_KERNEL void select_rows(ARENA_PARAMETERS, global uchar *scratch, ulong weight_table, ulong value, ulong out,
                              uint width, uint value_rows_are_outputs, Norm norm) {
    local float shared[GROUP_SIZE];
    Cursor cursor = CURSOR(TABLE(weight_table));
    uint output = get_global_id(1);
    global const float *from = ROW(value, width, value_rows_are_outputs ? output : TOKEN(output)->output_row);
    float squares = 0.0f;
    for (uint i = get_local_id(0); i < width; i += GROUP_SIZE) squares += from[i] * from[i];
    float factor = inverse_rms(squares, width, norm, shared);
    for (uint i = get_local_id(0); i < width; i += GROUP_SIZE) {
        ROW(out, width, output)[i] = norm.weight == ABSENT ?
            from[i] : from[i] * factor * vector_element(&cursor, norm.weight, i);
    }
}
