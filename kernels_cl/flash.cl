// Fused attention: a block of ROWS rows over one split of its keys, a tile at a time, with an online softmax.
// Prefill builds it with 32 rows. Decode builds it with one query's heads, and splits the keys many ways.
//
// The queries and a tile's scores lie in local memory, where all threads read the same address at once.
// Each key and value goes from its page straight to the one thread that needs it:
//
//     scores    a thread has KEYS keys, and ROWS sums for each
//     softmax   PARTS threads share a row
//     values    a thread has CHANNELS channels, and ROWS sums for each
//
// The result is a partial one, which merge.cl finishes.

#include "attention.h"

CONSTANT(2, ROWS)
CONSTANT(3, KEYS)
CONSTANT(4, CHANNELS)
CONSTANT(5, SLAB)  // the quads of a query that local memory holds at once

DERIVED(SCORE_SUMS, KEYS * ROWS)
DERIVED(VALUE_SUMS, CHANNELS * ROWS)
#define TILE (THREADS * KEYS)
#define PAGES (TILE / PAGE)
#define PITCH (TILE + 4)  // rows start in different banks
#define PARTS (THREADS / ROWS)

// With the device's narrow products a query becomes a Quad too, its peak scaled to QUERY_PEAK.
#define NARROW (INTEGER_DOT || FP16)
#if INTEGER_DOT
#define QUERY_PEAK 127.0f
#define Sum int
#elif FP16
#define QUERY_PEAK 0.25f  // four products cannot overflow
#define Sum float
#else
#define Sum float
#endif

// edgeattn.gpu.tiling.Tiling.local_bytes adds these up.
#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float4, queries) reads(2, Quad, pages) writes(3, float, partials)
#define LOCALS(array)                                                                                \
    array(float4, slab, FP16 != 0 ? 1 : SLAB * ROWS)                                                 \
    array(Quad, narrow_slab, INTEGER_DOT + FP16 != 0 ? SLAB * ROWS : 1)                              \
    array(float4, offsets, KV_BITS == 8 ? PAGES * SLAB : 1) array(float, shifts, PAGES * ROWS)       \
    array(float, scores, ROWS * PITCH) array(float, factors, TILE) array(int, starts, 2 * PAGES)     \
    array(int4, rows, ROWS) array(int, peaks, ROWS) array(float, decays, ROWS)                       \
    array(int, words, BLOCK_WORDS)
DECLARE

#include "bias.h"

// Its own inverse: a float's bits to an int that orders as the float does.
INLINE int ordered(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// `starts` is a ring with the pages of this tile and the next, so that no load waits for the page table.
#define START_OF(key) starts[(key) / PAGE % (2 * PAGES)]

INLINE void look_up_pages(BOUND Block block, int tile) {
    int key = tile + THREAD * PAGE;
    if (THREAD >= PAGES) return;
    int page = key < end_key(args, block) ? plan[block.table_at + key / PAGE] : -1;
    START_OF(key) = head_start(args, page, KV_HEAD);
}

INLINE bool some_row_sees(BOUND Block block, int key) {
    for (int r = block.rows - 1; r >= 0; r--)
        if (bias_of(PASS rows[r], key) != HIDDEN) return true;
    return false;
}

INLINE void load_queries(BOUND Block block, int first, int count) {
    for (int i = THREAD; i < count * ROWS; i += THREADS) {
        float4 q = QUERY(block, i % ROWS, first + i / ROWS);
#if !FP16
        slab[i] = q;
#endif
#if NARROW
        float unit = as_float(rows[i % ROWS].w);
        narrow_slab[i] = narrow(unit > 0.0f ? q / unit : splat4(0.0f));
#endif
    }
}

// `at` has each key's first quad, or -1.
INLINE void multiply_keys(BOUND INOUT(Sum, sums, SCORE_SUMS), INOUT(int, at, KEYS), int first, int count) {
    for (int quad = 0; quad < count; quad++) {
#if NARROW
        Quad key[KEYS];
        UNROLL for (int k = 0; k < KEYS; k++) key[k] = pages[max(at[k], 0) + (first + quad) * PAGE];
#else
        float4 key[KEYS];
        UNROLL for (int k = 0; k < KEYS; k++) key[k] = widen(pages[max(at[k], 0) + (first + quad) * PAGE]);
#endif
        UNROLL for (int r = 0; r < ROWS; r++) {
#if INTEGER_DOT
            Quad q = narrow_slab[quad * ROWS + r];
            UNROLL for (int k = 0; k < KEYS; k++) sums[k * ROWS + r] += dot_bytes(q, key[k]);
#elif FP16
            Quad q = narrow_slab[quad * ROWS + r];
            UNROLL for (int k = 0; k < KEYS; k++) sums[k * ROWS + r] += dot_halves(q, key[k]);
#else
            float4 q = slab[quad * ROWS + r];
            UNROLL for (int k = 0; k < KEYS; k++)
                sums[k * ROWS + r] = add_dot(sums[k * ROWS + r], q, key[k]);
#endif
        }
    }
}

#if KV_BITS == 8
INLINE void load_offsets(BOUND int tile, int first, int count) {
    for (int i = THREAD; i < PAGES * SLAB; i += THREADS) {
        int start = i % SLAB < count ? START_OF(tile + i / SLAB * PAGE) : -1;
        offsets[i] = start >= 0 ? OFFSET_QUAD(start, first + i % SLAB) : splat4(0.0f);
    }
}

// Each row times each page's key offset.
INLINE void multiply_offsets(BOUND int first, int count) {
    for (int i = THREAD; i < PAGES * ROWS; i += THREADS) {
        float shift = first == 0 ? 0.0f : shifts[i];
        for (int quad = 0; quad < count; quad++)
            shift = add_dot(shift, slab[quad * ROWS + i % ROWS], offsets[i / ROWS * SLAB + quad]);
        shifts[i] = shift;
    }
}
#endif

// Fills `scores` with the tile's logits, and `factors` with each value's scale, or 0 if no row sees it.
INLINE void score_tile(BOUND Block block, int tile) {
    int end = end_key(args, block);
    bool inside = min(tile + TILE, end) - 1 <= rows[0].x && tile > rows[ROWS - 1].x - args.window;
    bool all_seen = args.masked == 0 && (args.window == 0 || inside);

    int at[KEYS];
    Sum sums[SCORE_SUMS];
    bool busy = false;
    UNROLL for (int k = 0; k < KEYS; k++) {
        int key = tile + k * THREADS + THREAD, start = key < end ? START_OF(key) : -1;
        at[k] = start >= 0 && (all_seen || some_row_sees(PASS block, key)) ? start + key % PAGE : -1;
        busy = busy || at[k] >= 0;
        UNROLL for (int r = 0; r < ROWS; r++) sums[k * ROWS + r] = 0;
    }

    for (int first = 0; first < DIM_QUADS; first += SLAB) {
        int count = min(SLAB, DIM_QUADS - first);
        SYNC();
        if (DIM_QUADS > SLAB || tile == first_key(args, block)) load_queries(PASS block, first, count);
#if KV_BITS == 8
        load_offsets(PASS tile, first, count);
#endif
        SYNC();
        if (busy) multiply_keys(PASS sums, at, first, count);
#if KV_BITS == 8
        multiply_offsets(PASS first, count);
#endif
    }
#if KV_BITS == 8
    SYNC();
#endif

    look_up_pages(PASS block, tile + TILE);
    UNROLL for (int k = 0; k < KEYS; k++) {
        int column = k * THREADS + THREAD;
        bool seen = at[k] >= 0;
#if KV_BITS == 8
        float scale = seen ? as_float(pages[at[k] + KEY_SCALES]) : 0.0f;
        float weight = seen ? as_float(pages[at[k] + KEY_WEIGHTS]) : 0.0f;
        factors[column] = seen ? as_float(pages[at[k] + VALUE_SCALES]) : 0.0f;
#else
        factors[column] = seen ? 1.0f : 0.0f;
#endif
        UNROLL for (int r = 0; r < ROWS; r++) {
            float score = convert_float(sums[k * ROWS + r]);
#if NARROW
            score *= as_float(rows[r].w);
#endif
#if KV_BITS == 8
            score = score * scale + weight * shifts[(PAGES == 1 ? 0 : column / PAGE * ROWS) + r];
#endif
            scores[r * PITCH + column] = seen ? score : HIDDEN;
        }
        if (seen && (!all_seen || args.alibi_at != 0 || args.softcap != 0.0f))
            for (int r = 0; r < ROWS; r++) {
                float bias = bias_of(PASS rows[r], tile + column);
                scores[r * PITCH + column] = logit_of(PASS scores[r * PITCH + column], bias);
            }
    }
}

// Raises each row's entry of `peaks` to its largest logit. Only the result's order matters, not the threads'.
INLINE void raise_peaks(BOUND int row, int part) {
#if SUBGROUPS
    for (int r = 0; r < ROWS; r++) {
        float peak = LOWEST;
        UNROLL for (int k = 0; k < KEYS; k++) peak = fmax(peak, scores[r * PITCH + k * THREADS + THREAD]);
        peak = sub_group_reduce_max(peak);
        if (leads_sub_group()) atomic_raise(peaks[r], ordered(as_int(peak)));
    }
#else
    SYNC();
    float peak = LOWEST;
    for (int column = 4 * part; part < PARTS && column < TILE; column += 4 * PARTS)
        peak = fmax(peak, largest(FLOATS_AT(scores, row * PITCH + column)));
    if (peak > LOWEST) atomic_raise(peaks[row], ordered(as_int(peak)));
#endif
}

// Turns this thread's part of a row from logits into weights, and returns their sum.
INLINE float exponentiate(BOUND int row, int part, float peak) {
    float total = 0.0f;
    for (int column = 4 * part; column < TILE; column += 4 * PARTS) {
        int at = row * PITCH + column;
        float4 weights = exp(FLOATS_AT(scores, at) - peak);
        scores[at] = weights.x;
        scores[at + 1] = weights.y;
        scores[at + 2] = weights.z;
        scores[at + 3] = weights.w;
        total += (weights.x + weights.y) + (weights.z + weights.w);
    }
    return total;
}

INLINE void add_values(BOUND INOUT(float, sums, VALUE_SUMS), int tile, int count) {
    UNROLL for (int r = 0; r < ROWS; r++) {
        float decay = decays[r];
        UNROLL for (int c = 0; c < CHANNELS; c++) sums[c * ROWS + r] *= decay;
    }
    for (int column = 0; column < count; column += 4) {
        float4 factor = FLOATS_AT(factors, column);
        if (factor.x == 0.0f && factor.y == 0.0f && factor.z == 0.0f && factor.w == 0.0f) continue;
        int at = START_OF(tile + column) + VALUES + column % PAGE / 4 * args.value_dim;
        float4 value[CHANNELS];
        UNROLL for (int c = 0; c < CHANNELS; c++) {
            int channel = min(c * THREADS + THREAD, args.value_dim - 1);
            value[c] = times_or_zero(widen(pages[at + channel]), factor);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            float4 weights = FLOATS_AT(scores, r * PITCH + column);
            UNROLL for (int c = 0; c < CHANNELS; c++)
                sums[c * ROWS + r] = add_dot(sums[c * ROWS + r], weights, value[c]);
        }
    }
}

KERNEL {
    if (THREAD < BLOCK_WORDS) words[THREAD] = plan[TASK_AT + THREAD];
    SYNC();
    Block block = BLOCK_AT(words, 0);
    int row = THREAD % ROWS, part = THREAD / ROWS;
    bool live = SPLIT < splits_of(block), resumes = live && args.resume != 0;
    MAY_RETURN_IF(!live)  // the grid is for the longest context, so that it can be replayed
    int partial = partial_index(args, block, SPLIT, 0), pitch = DECAY + 1;

    float peak = resumes ? partials[partial + row * pitch + PEAK] : LOWEST, earlier_peak = peak;
    float total = 0.0f, sums[VALUE_SUMS];
    UNROLL for (int i = 0; i < VALUE_SUMS; i++) sums[i] = 0.0f;
    if (live && part == 0) {
        int4 described = describe_row(PASS block, row);
#if NARROW
        described.w = as_int(QUERY(block, row, DIM_QUADS).x / QUERY_PEAK);
#endif
        rows[row] = described;
        peaks[row] = ordered(as_int(peak));
    }
    look_up_pages(PASS block, first_key(args, block));
    SYNC();

    int end = end_key(args, block);
    for (int tile = first_key(args, block); tile < end; tile += TILE) {
        score_tile(PASS block, tile);
        raise_peaks(PASS row, part);
        SYNC();
        if (part < PARTS) {
            float raised = as_float(ordered(peaks[row])), decay = exp(peak - raised);
            total = total * decay + exponentiate(PASS row, part, raised);
            peak = raised;
            if (part == 0) decays[row] = decay;
        }
        SYNC();
        if (THREAD < args.value_dim) add_values(PASS sums, tile, min(TILE, end - tile));
    }

    SYNC_ALL();
    factors[THREAD] = total;
    if (part == 0) decays[row] = exp(earlier_peak - peak);
    SYNC();
    if (!live) return;
    if (part == 0) {
        int at = partial + row * pitch;
        for (int other = 1; other < PARTS; other++) total += factors[other * ROWS + row];
        partials[at + TOTAL] = resumes ? total + partials[at + TOTAL] * decays[row] : total;
        partials[at + PEAK] = peak;
    }
    // By way of this thread's column of `scores`, so that the loop with the branches need not be unrolled.
    UNROLL for (int c = 0; c < CHANNELS; c++) {
        UNROLL for (int r = 0; r < ROWS; r++) scores[r * PITCH + THREAD] = sums[c * ROWS + r];
        for (int r = 0; r < block.rows && c * THREADS + THREAD < args.value_dim; r++) {
            int at = partial + r * pitch + c * THREADS + THREAD;
            partials[at] = scores[r * PITCH + THREAD] + (resumes ? partials[at] * decays[r] : 0.0f);
        }
    }
}
