// What every program begins with. The host defines GROUP_SIZE and the other capitals not defined here.

// A compiler could otherwise fuse a multiply and an add for one token of a batch and not for the next.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
// PoCL copies the code between barriers many times over, and builds far sooner with these left out of it.
#ifdef ON_CPU
#define ROUTINE static __attribute__((noinline))
#else
#define ROUTINE INLINE
#endif
#define EACH(i, count) _Pragma("unroll") for (uint i = 0; i < (count); i++)
#define TASKS(count) for (uint task = get_local_id(0); task < (count); task += GROUP_SIZE)
#define GROUP_KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))

// ---- The arena ----
// Weights and KV have addresses as if they lay in one piece. A table gives each page of such an
// address space its place: (page within a buffer) * 8 + buffer. Data lies in aligned lines of at
// most 1 KiB, so no line crosses a page.

#define ARENA_PARAMETERS                                                             \
    global uchar *buffer0, global uchar *buffer1, global uchar *buffer2,             \
    global uchar *buffer3, global uchar *buffer4, global uchar *buffer5,             \
    global uchar *buffer6, global uchar *buffer7, uint page_shift

// Remembers the last page it found, so that most loads skip the table.
typedef struct {
    global uchar *buffer0, *buffer1, *buffer2, *buffer3, *buffer4, *buffer5, *buffer6, *buffer7;
    uint page_shift;
    global const uint *table;
    uint page;
    global uchar *page_start;
} Cursor;

#define CURSOR(table) \
    {buffer0, buffer1, buffer2, buffer3, buffer4, buffer5, buffer6, buffer7, page_shift, table, UINT_MAX, 0}

// The same arena, under another table.
INLINE Cursor under(Cursor cursor, global const uint *table) {
    cursor.table = table;
    cursor.page = UINT_MAX;
    return cursor;
}

INLINE global uchar *locate(Cursor *cursor, ulong address) {
    uint page = address >> cursor->page_shift;
    if (page != cursor->page) {
        uint entry = cursor->table[page];
        global uchar *low = entry & 2 ? (entry & 1 ? cursor->buffer3 : cursor->buffer2)
                                      : (entry & 1 ? cursor->buffer1 : cursor->buffer0);
        global uchar *high = entry & 2 ? (entry & 1 ? cursor->buffer7 : cursor->buffer6)
                                       : (entry & 1 ? cursor->buffer5 : cursor->buffer4);
        global uchar *buffer = entry & 4 ? high : low;
        cursor->page = page;
        cursor->page_start = buffer + ((ulong)(entry >> 3) << cursor->page_shift);
    }
    return cursor->page_start + ((uint)address & ((1u << cursor->page_shift) - 1));
}

INLINE float vector_element(Cursor *cursor, ulong vector, uint index) {
    return *(global const float *)locate(cursor, vector + 4 * (ulong)index);
}

// ---- Scratch ----
// Laid out by scratch.py. It opens with the step, so that no argument changes from one step to the next.

#define ABSENT ULONG_MAX  // in place of an address

typedef struct {
    uint generated, tokens, outputs, generated_runs;
    uint candidates;
    uint token_bytes;  // from one Token to the next
} Step;

// A float2 (cos, sin) for each rotated pair follows.
typedef struct {
    uint position;
    uint output_row;           // in the i-th Token, the row of the i-th output
    uint run_row, run_tokens;  // in the i-th Token, the first row and the length of the i-th run
    uint kv_table, window_table, next_state_table, state_table;  // where in scratch its run's page tables lie
    uint window_start;         // the position at which the window's table begins
    uint unused;
} Token;

#define STEP ((global const Step *)scratch)
#define TOKEN(index) ((global const Token *)(scratch + sizeof(Step) + (index) * STEP->token_bytes))
#define TABLE(offset) ((global const uint *)(scratch + (offset)))
#define ROW(offset, width, row) ((global float *)(scratch + (offset)) + (ulong)(row) * (width))

// ---- Norms ----

typedef struct {
    ulong weight;
    float eps;
    uint unused;
} Norm;

INLINE float inverse_rms(float squares, uint width, Norm norm) { return 1.0f / sqrt(squares / width + norm.eps); }

// ---- Arithmetic ----
// No vector is made of shorter ones, and none of 16 is taken apart: Oclgrind 21.10's check for uninitialized
// values crashes on the one and is wrong about the other.

INLINE uint divide_up(uint a, uint b) { return (a + b - 1) / b; }
INLINE uint round_up(uint a, uint b) { return divide_up(a, b) * b; }

INLINE float sum_of_4(float4 x) { return (x.x + x.z) + (x.y + x.w); }

// Magnitudes are compared by their bits, under which a NaN is the largest and so is never lost.
INLINE uint largest_of_4(float4 x) {
    uint4 bits = as_uint4(x) & 0x7fffffffu;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Halves are loaded as integers first: vload_half may not assume that its address is aligned.
// They reach it as bytes, the one type that a half may alias.
INLINE float from_half(ushort bits) {
    uchar bytes[2] __attribute__((aligned(2))) = {bits, bits >> 8};
    return vload_half(0, (const half *)bytes);
}

INLINE float4 from_4_halves(uint2 bits) {
    return (float4)(from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y), from_half(bits.y >> 16));
}

INLINE float4 from_4_bfloats(uint2 bits) { return as_float4(bits.xxyy << (uint4)(16, 0, 16, 0) & 0xffff0000u); }

// ---- Sources ----

typedef struct {
    ulong value, gate;
    Norm norm;
    uint columns, activation;
    uint value_stride, gate_stride;  // from one row to the next, since either may be a view
    uint ragged, unused;             // unless it is, rows are aligned and hold whole runs of 16 columns
} Source;

INLINE float times_sigmoid(float x, float gate) { return x / (1.0f + exp(-gate)); }
ROUTINE float4 times_sigmoids(float4 x, float4 gates) { return x / (1.0f + exp(-gates)); }

ROUTINE float activated(float gate, uint activation) {
    if (activation == ACTIVATION_IDENTITY) return gate;
    // (1 + tanh(x)) / 2 is sigmoid(2x).
    float steep = activation == ACTIVATION_SILU ? gate : gate * fma(gate * gate, 0.07135481627f, 1.595769122f);
    if (activation == ACTIVATION_SILU || activation == ACTIVATION_GELU_TANH) return times_sigmoid(gate, steep);
    if (activation == ACTIVATION_RELU_SQUARED) return gate < 0.0f ? 0.0f : gate * gate;  // fmax would drop a NaN
    // Abramowitz and Stegun's 7.1.26, good to about 1e-7 here, and a small part of the code that erfc is.
    float t = 1.0f / fma(fabs(gate), 0.3275911f * M_SQRT1_2_F, 1.0f);
    float series = fma(fma(1.061405429f, t, -1.453152027f), t, 1.421413741f);
    series = fma(fma(series, t, -0.284496736f), t, 0.254829592f);
    float tail = 0.5f * t * series * exp(-0.5f * gate * gate);
    return gate < 0.0f ? tail : 1.0f - tail;
}

INLINE float4 load_quarter(Source source, global const float *row, uint column) {
#define AT(i) (column + i < source.columns ? row[column + i] : 0.0f)
    return source.ragged ? (float4)(AT(0), AT(1), AT(2), AT(3)) : *(global const float4 *)(row + column);
}

INLINE float4 value_quarter(global uchar *scratch, Source source, uint row, uint column) {
    return load_quarter(source, ROW(source.value, source.value_stride, row), column);
}

ROUTINE float4 gate_quarter(global uchar *scratch, Source source, uint row, uint column) {
    float4 gate = load_quarter(source, ROW(source.gate, source.gate_stride, row), column);
    return (float4)(activated(gate.x, source.activation), activated(gate.y, source.activation),
                    activated(gate.z, source.activation), activated(gate.w, source.activation));
}

// Before the norm.
ROUTINE float source_at(global uchar *scratch, Source source, uint row, uint column) {
    float x = ROW(source.value, source.value_stride, row)[column];
    if (source.gate == ABSENT) return x;
    return x * activated(ROW(source.gate, source.gate_stride, row)[column], source.activation);
}
