// Moves rows from a landing buffer into pages, as tiles, and KV either way.
//
// A block in a file is a number of 16-byte pieces and a few extra bytes, such as its scale, that
// throw the pieces out of alignment. A tile holds `tile_rows` rows: first piece 0 of each row, then
// piece 1 of each row and so on, and after all pieces the extras in the same way, 2 bytes at a time.
// Work-items with neighbouring rows thus read neighbouring, aligned words. Nothing grows, except
// that rows are padded to a whole tile, and float rows with zeros to a whole block of 16.

typedef struct {
    ulong address;  // of the first tile, under the table
    uint table_at, rows_at;  // where in the landing buffer a table of the tensor's pages and the rows begin
    uint first_row, rows, tile_rows;
    uint row_bytes, blocks, block_bytes;
    uint pieces_at;  // within a block: 0, or the size of the extras if they come first
    uint unused;
} Placement;

// A work-item a block.
GROUP_KERNEL void place(ARENA_PARAMETERS, global const uchar *landing, Placement p) {
    uint landed_row = get_global_id(0) % p.rows, block = get_global_id(0) / p.rows;
    if (block >= p.blocks) return;
    Cursor cursor = CURSOR((global const uint *)(landing + p.table_at));
    uint pieces = p.block_bytes / 16, extras = p.block_bytes % 16 / 2;
    uint row = p.first_row + landed_row, slot = row % p.tile_rows;
    ulong tile = p.address + (ulong)(row - slot) * p.blocks * p.block_bytes;

    uint block_at = block * p.block_bytes;
    global const ushort *from = (global const ushort *)(landing + p.rows_at + landed_row * p.row_bytes + block_at);
    uint halves_left = (p.row_bytes - block_at) / 2;
    for (uint i = 0; i < pieces; i++) {
        uint first = p.pieces_at / 2 + 8 * i;
        ushort8 piece;
        if (first + 8 <= halves_left) {
            piece = vload8(0, from + first);
        } else {
            ushort padded[8];
            for (uint j = 0; j < 8; j++) padded[j] = first + j < halves_left ? from[first + j] : 0;
            piece = vload8(0, padded);
        }
        *(global ushort8 *)locate(&cursor, tile + ((block * pieces + i) * p.tile_rows + slot) * 16) = piece;
    }

    ulong tile_extras = tile + p.blocks * pieces * p.tile_rows * 16;
    for (uint i = 0; i < extras; i++) {
        ushort extra = from[(p.pieces_at ? 0 : 8 * pieces) + i];
        *(global ushort *)locate(&cursor, tile_extras + ((block * extras + i) * p.tile_rows + slot) * 2) = extra;
    }
}

typedef struct {
    uint first, count;  // 16-byte pieces of the block
    uint data_at;       // where in the landing buffer they lie
    uint outward;
} Stretch;

// A work-item a piece. The landing buffer opens with a table of the KV block's pages.
GROUP_KERNEL void move_kv(ARENA_PARAMETERS, global uchar *landing, Stretch stretch) {
    uint index = get_global_id(0);
    if (index >= stretch.count) return;
    Cursor cursor = CURSOR((global const uint *)landing);
    global uint4 *paged = (global uint4 *)locate(&cursor, 16 * (ulong)(stretch.first + index));
    global uint4 *landed = (global uint4 *)(landing + stretch.data_at) + index;
    if (stretch.outward) *landed = *paged;
    else *paged = *landed;
}
