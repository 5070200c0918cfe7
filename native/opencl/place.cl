// Moves rows from a landing buffer into pages, as tiles, and a sequence's blocks either way.
//
// A block in a file is a number of 16-byte pieces and a few extra bytes, such as its scale, that
// throw the pieces out of alignment. A tile holds `tile_rows` rows: first piece 0 of each row, then
// piece 1 of each row and so on, and after all pieces the extras in the same way, 2 bytes at a time.
// Work-items with neighbouring rows thus read neighbouring, aligned words. Nothing grows, except
// that rows are padded to a whole tile, and float rows with zeros to a whole block of 16.

#define SPAN_HALVES 256

// As parcels.py packs it.
typedef struct {
    ulong address;  // of the tensor, within its unit
    uint work_groups;
    uint rows_at;  // in the parcel
    uint first_row, rows, tile_rows;
    uint row_bytes, blocks, span_blocks, block_bytes;
    uint pieces_at;  // within a block: 0, or the size of the extras if they come first
} Placement;

// A work-group takes a span of blocks in each row of a tile. It reads along the rows and writes
// across them, through local memory, so that neighbouring work-items touch neighbouring bytes both times.
GROUP_KERNEL void place(ARENA_PARAMETERS, global const uchar *parcel) {
    local ushort span[TILE_ROWS][SPAN_HALVES + 2];  // padded to put each row in another bank
    global const Placement *next = (global const Placement *)(parcel + *(global const uint *)parcel);
    uint group = get_group_id(0), item = get_local_id(0);
    while (group >= next->work_groups) group -= next++->work_groups;
    Placement p = *next;

    uint spans = (p.blocks + p.span_blocks - 1) / p.span_blocks;
    uint first_block = group % spans * p.span_blocks, blocks = min(p.span_blocks, p.blocks - first_block);
    uint top_row = (p.first_row / p.tile_rows + group / spans) * p.tile_rows;
    // A parcel may hold only some of a tile's rows.
    uint first_slot = max(p.first_row, top_row) - top_row;
    uint stop_slot = min(p.first_row + p.rows - top_row, p.tile_rows);

    uint block_halves = p.block_bytes / 2, halves_left = p.row_bytes / 2 - first_block * block_halves;
    for (uint slot = first_slot; slot < stop_slot; slot++) {
        uint row_at = p.rows_at + (top_row + slot - p.first_row) * p.row_bytes;
        global const ushort *from = (global const ushort *)(parcel + row_at) + first_block * block_halves;
        for (uint i = item; i < blocks * block_halves; i += GROUP_SIZE) span[slot][i] = i < halves_left ? from[i] : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    uint slot = item % p.tile_rows, lane = item / p.tile_rows, lanes = GROUP_SIZE / p.tile_rows;
    if (slot < first_slot || slot >= stop_slot) return;
    Cursor cursor = CURSOR((global const uint *)parcel + 1);
    uint pieces = p.block_bytes / 16, extras = p.block_bytes % 16 / 2;
    ulong tile = p.address + (ulong)top_row * p.blocks * p.block_bytes;
    for (uint i = lane; i < blocks * pieces; i += lanes) {
        ushort8 piece = vload8(0, &span[slot][i / pieces * block_halves + p.pieces_at / 2 + i % pieces * 8]);
        *(global ushort8 *)locate(&cursor, tile + ((first_block * pieces + i) * p.tile_rows + slot) * 16) = piece;
    }
    ulong tile_extras = tile + p.blocks * pieces * p.tile_rows * 16;
    for (uint i = lane; i < blocks * extras; i += lanes) {
        ushort extra = span[slot][i / extras * block_halves + (p.pieces_at ? 0 : 8 * pieces) + i % extras];
        *(global ushort *)locate(&cursor, tile_extras + ((first_block * extras + i) * p.tile_rows + slot) * 2) = extra;
    }
}

// It opens the landing buffer, and a table of the pages that it lies in follows.
typedef struct {
    uint first, count;  // 16-byte pieces of those pages
    uint data_at;       // where in the landing buffer they lie
    uint outward;
} Stretch;

// A work-item a piece.
GROUP_KERNEL void move_kv(ARENA_PARAMETERS, global uchar *landing) {
    Stretch stretch = *(global const Stretch *)landing;
    uint index = get_global_id(0);
    if (index >= stretch.count) return;
    Cursor cursor = CURSOR((global const uint *)(landing + sizeof(Stretch)));
    global uint4 *paged = (global uint4 *)locate(&cursor, 16 * (ulong)(stretch.first + index));
    global uint4 *landed = (global uint4 *)(landing + stretch.data_at) + index;
    if (stretch.outward) *landed = *paged;
    else *paged = *landed;
}
