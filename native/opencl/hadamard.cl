// A rotation, of which a work-group takes a segment of one row: whole blocks, which it turns in local memory.

typedef struct {
    ulong signs;  // in scratch: a bit for each column, set for -1
    ulong out;
    uint block;    // 0 if there is no rotation
    uint segment;  // columns
    float scale;
    uint unused;
} Rotation;

// The signs, and the two rounds that stay within four columns.
INLINE float4 begin_rotation(global uchar *scratch, Rotation rotation, uint column, float4 x) {
    uint signs = scratch[rotation.signs + column / 8] >> column % 8;
    x = as_float4(as_uint4(x) ^ ((uint4)(signs) << (uint4)(31, 30, 29, 28) & 0x80000000u));
    x = (float4)(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
    return (float4)(x.x + x.z, x.y + x.w, x.x - x.z, x.y - x.w);
}

INLINE void end_rotation(Rotation rotation, local float4 *segment, uint fours, global float *out) {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint apart = 1; apart < rotation.block / 4; apart *= 2) {
        TASKS(fours / 2) {
            local float4 *pair = segment + 2 * task - (task & (apart - 1));
            float4 a = pair[0], b = pair[apart];
            pair[0] = a + b, pair[apart] = a - b;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    TASKS(fours) ((global float4 *)out)[task] = segment[task] * rotation.scale;
}
