// Fused attention: a block of ROWS rows over one split of its keys, a tile at a time, with an online softmax.
// Prefill builds it with many rows. Decode builds it with one query's heads, and splits the keys many ways.
//
// Keys and values go from their page straight to registers, in squares of four tokens by four channels: one
// 16-byte load of int8. A thread multiplies each square by a band of BAND rows, so that it has 4 * BAND sums,
// which a phone's registers can hold. A band's threads form teams, which share out what is summed over:
//
//               a thread has      the teams share     and their sums meet
//     scores    four keys         the channels        in `cells`, after each tile
//     values    four channels     the tile's keys     in `cells`, at the end
//
// Between those, a thread turns its own cells, each four keys of one row, from scores into weights.
// The result is a partial one, which merge.cl finishes. An int4 cache has two builds, one for each type of page.

#include "attention.h"

CONSTANT(2, ROWS)
CONSTANT(3, BAND)
CONSTANT(4, TILE)         // keys
CONSTANT(5, QUADS)        // room for a query
CONSTANT(6, VALUE_LANES)  // the threads of a team, in the values' turn
CONSTANT(7, SWEEPS)       // that they take to cover a value's channels
CONSTANT(8, KEPT)         // whether the float queries lie in local memory
CONSTANT(9, PARKED)       // whether the values' sums do, between tiles

#define LANES (TILE / 4)
#define PAGES (TILE / PAGE)
#define BAND_THREADS (THREADS / (ROWS / BAND))
#define KEY_TEAMS (BAND_THREADS / LANES)
#define VALUE_TEAMS (BAND_THREADS / VALUE_LANES)
DERIVED(VALUE_SUMS, SWEEPS * BAND)

#define FIRST_ROW (over(THREAD, BAND_THREADS) * BAND)
#define LANE modulo(THREAD, LANES)
#define KEY_TEAM over(modulo(THREAD, BAND_THREADS), LANES)
#define VALUE_LANE modulo(THREAD, VALUE_LANES)
#define VALUE_TEAM over(modulo(THREAD, BAND_THREADS), VALUE_LANES)
#define EACH_OWN(row) ROLLED for (int row = over(THREAD, LANES); row < ROWS; row += THREADS / LANES)

// With integer dot products, a query is quantized to 8 bits, and a weight to 15, in a high and a low byte.
// A mixed dot takes those as its unsigned side, the queries with 128 added.
#if INTEGER_DOT || MIXED_DOT
#define DOTS 1
#else
#define DOTS 0
#endif
#define LEAST_NORMAL_BITS 0x800000
#define WEIGHT_STEPS (127.0f * 256.0f)
#if MIXED_DOT
#define dot_of dot_mixed_bytes
#define QUERY_ZEROS 0x80808080u
#define LOW_BYTE_LEAST 0
#else
#define dot_of dot_bytes
#define QUERY_ZEROS 0u
#define LOW_BYTE_LEAST (-128)
#endif
#define DOTS_WITH(square, bytes) \
    make_int4(dot_of(square.x, bytes), dot_of(square.y, bytes), dot_of(square.z, bytes), dot_of(square.w, bytes))
#define ADD_DOTS(sums, square, floats) \
    add_dots(sums, floats, widen(square.x), widen(square.y), widen(square.z), widen(square.w))

// What one load takes of a page: a square of int8 or of codes, or four floats.
#if KV_BITS == 4
#define Load uint2
#define floats_in(load) unpack_bfloats(load)
#else
#define Load uint4
#define floats_in(load) as_float4(load)
#endif

// edgeattn.gpu.tiling.Tiling.local_bytes adds these up.
#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float4, queries) reads(2, Load, pages) writes(3, float4, partials)
#define IF(needed, size) ((needed) != 0 ? (size) : 1)
#define SCALED (8 / KV_BITS)
#define LOCALS(array)                                                                                   \
    array(uint4, cells, THREADS * BAND) array(float4, parked, IF(PARKED, THREADS * VALUE_SUMS))         \
    array(float4, kept, IF(KEPT, QUADS * ROWS)) array(uint, quantized, IF(DOTS, QUADS * ROWS))          \
    array(float4, scales, IF(SCALED, 3 * LANES)) array(float4, offsets, IF(SCALED, PAGES * QUADS))      \
    array(int4, rows, ROWS) array(float, shifts, IF(SCALED, 4 * PAGES * ROWS))                          \
    array(int, peaks, ROWS) array(float, earlier_peaks, ROWS) array(float, decays, ROWS)                \
    array(float, totals, ROWS * LANES) array(int, heaviest, IF(DOTS, ROWS))                             \
    array(int, starts, 2 * PAGES) array(int, words, BLOCK_WORDS)
DECLARE

#include "bias.h"

// Read again after each barrier, so that it takes no registers in between.
#define BLOCK BLOCK_AT(words, 0)
#define CELL(row, lane) cells[(row) * LANES + (lane)]

// Its own inverse: a float's bits to an int that orders as the float does.
INLINE int ordered(int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }
#define PEAK_OF(row) as_float(ordered(peaks[row]))

STRUCT(Square) {
    Quad x, y, z, w;
};

// `at` counts Quads, and is a multiple of 4.
INLINE Square square_at(BOUND int at) {
#if KV_BITS == 4
    uint2 a = pages[at >> 2];
    Square square = {high_codes(a.x << 4), high_codes(a.x), high_codes(a.y << 4), high_codes(a.y)};
#elif KV_BITS == 8
    uint4 a = pages[at >> 2];
    Square square = {a.x, a.y, a.z, a.w};
#elif KV_BITS == 16
    uint4 a = pages[at >> 1], b = pages[(at >> 1) + 1];
    Square square = {a.xy, a.zw, b.xy, b.zw};
#else
    Square square = {pages[at], pages[at + 1], pages[at + 2], pages[at + 3]};
#endif
    return square;
}

// `starts` is a ring with the pages of this tile and the next, so that no load waits for the page table.
#define START_OF(key) starts[modulo(over(key, PAGE), 2 * PAGES)]

INLINE void look_up_pages(BOUND Block block, int tile) {
    int key = tile + THREAD * PAGE;
    if (THREAD >= PAGES) return;
    int page = key < end_key(args, block) ? plan[block.table_at + over(key, PAGE)] : -1;
    START_OF(key) = head_start(args, page, KV_HEAD);
}

INLINE void load_queries(BOUND Block block) {
    for (int i = THREAD; KEPT + DOTS != 0 && i < DIM_QUADS * ROWS; i += THREADS) {
        float4 q = QUERY(block, modulo(i, ROWS), over(i, ROWS));
        if (KEPT != 0) kept[i] = q;
#if DOTS
        float unit = as_float(rows[modulo(i, ROWS)].w);
        quantized[i] = narrow(unit > 0.0f ? q / unit : splat4(0.0f)) ^ QUERY_ZEROS;
#endif
    }
}

INLINE float4 query_quad(BOUND Block block, int row, int d) {
    if (KEPT != 0) return kept[d * ROWS + row];
    return QUERY(block, row, d);
}

// Leaves this thread's share of the tile's dot products in `cells`, as [team][row][lane].
INLINE void multiply_keys(BOUND Block block, int tile) {
    int start = START_OF(tile + 4 * LANE), at = start + modulo(4 * LANE, PAGE);
#if DOTS
    int4 sums[BAND], excess = make_int4(0, 0, 0, 0);
    UNROLL for (int r = 0; r < BAND; r++) sums[r] = excess;
#else
    float4 sums[BAND];
    UNROLL for (int r = 0; r < BAND; r++) sums[r] = splat4(0.0f);
#endif
    for (int d = KEY_TEAM; d < (start >= 0 ? DIM_QUADS : 0); d += KEY_TEAMS) {
        Square k = square_at(PASS at + d * PAGE);
#if DOTS
        if (QUERY_ZEROS != 0) excess += DOTS_WITH(k, QUERY_ZEROS);
        UNROLL for (int r = 0; r < BAND; r++) {
            uint q = quantized[d * ROWS + FIRST_ROW + r];
            sums[r] += DOTS_WITH(k, q);
        }
#else
        UNROLL for (int r = 0; r < BAND; r++)
            sums[r] = ADD_DOTS(sums[r], k, query_quad(PASS block, FIRST_ROW + r, d));
#endif
    }
    UNROLL for (int r = 0; r < BAND; r++) {
#if DOTS
        sums[r] -= excess;
#endif
        CELL(KEY_TEAM * ROWS + FIRST_ROW + r, LANE) = as_uint4(convert_float4(sums[r]));
    }
}

#if KV_BITS <= 8
// The keys' scales, their weights and the values' scales, and each page's key offset.
INLINE void load_scales(BOUND int tile) {
    for (int i = THREAD; i < 3 * LANES; i += THREADS) {
        int start = START_OF(tile + 4 * LANE), at = start + KEY_SCALES + over(i, LANES) * PAGE + modulo(4 * LANE, PAGE);
        float unit = over(i, LANES) == 1 ? 1.0f : SCALE_UNIT;
        scales[i] = start >= 0 ? floats_in(pages[at >> 2]) * unit : splat4(0.0f);
    }
    for (int i = THREAD; i < PAGES * QUADS; i += THREADS) {
        int start = modulo(i, QUADS) < DIM_QUADS ? START_OF(tile + over(i, QUADS) * PAGE) : -1;
        offsets[i] = start >= 0 ? floats_in(pages[((start + KEY_OFFSET) >> 2) + modulo(i, QUADS)]) : splat4(0.0f);
    }
}

// Each row times each page's key offset, in four parts.
INLINE void multiply_offsets(BOUND Block block) {
    for (int i = THREAD; i < 4 * PAGES * ROWS; i += THREADS) {
        int row = modulo(i >> 2, ROWS), page = over(i >> 2, ROWS);
        float shift = 0.0f;
        for (int d = i & 3; d < DIM_QUADS; d += 4)
            shift = add_dot(shift, query_quad(PASS block, row, d), offsets[page * QUADS + d]);
        shifts[i] = shift;
    }
}
#endif

// `here` is how many keys there are from `first` on.
INLINE float logit_at(BOUND float score, int row, int first, int i, int here) {
    return i < here ? logit_of(PASS score, bias_of(PASS rows[row], first + i)) : HIDDEN;
}

// Joins the teams' products into logits, and raises each row's peak. Only the result's order matters.
INLINE void make_logits(BOUND int tile, int end, bool all_seen) {
    int key = tile + 4 * LANE, here = START_OF(key) >= 0 ? end - key : 0;
    bool plain = all_seen && here >= 4 && args.alibi_at == 0 && args.softcap == 0.0f;
    EACH_OWN(row) {
        float4 x = as_float4(CELL(row, LANE));
        for (int team = 1; team < KEY_TEAMS; team++) x += as_float4(CELL(team * ROWS + row, LANE));
#if DOTS
        if (LANE == 0) heaviest[row] = LEAST_NORMAL_BITS;
        x *= as_float(rows[row].w);
#endif
#if KV_BITS <= 8
        float shift = sum_of(FLOATS_AT(shifts, 4 * (over(4 * LANE, PAGE) * ROWS + row)));
        x = x * scales[LANE] + scales[LANES + LANE] * shift;
#endif
        if (!plain)
            x = make_float4(logit_at(PASS x.x, row, key, 0, here), logit_at(PASS x.y, row, key, 1, here),
                            logit_at(PASS x.z, row, key, 2, here), logit_at(PASS x.w, row, key, 3, here));
        CELL(row, LANE) = as_uint4(x);
        if (largest(x) > earlier_peaks[row]) atomic_raise(peaks[row], ordered(as_int(largest(x))));
    }
}

// Turns logits into weights, which take over the values' scales.
INLINE void make_weights(BOUND int row) {
    float peak = PEAK_OF(row), decay = weight_of(earlier_peaks[row], peak);
    float4 weights = weights_of(as_float4(CELL(row, LANE)), splat4(peak));
    totals[row * LANES + LANE] = totals[row * LANES + LANE] * decay + sum_of(weights);
#if KV_BITS <= 8
    weights = times_or_zero(scales[2 * LANES + LANE], weights);
#endif
#if DOTS
    atomic_raise(heaviest[row], peak_of(weights));
#endif
    CELL(row, LANE) = as_uint4(weights);
    if (LANE == 0) decays[row] = decay;
}

// A thread's running sums, [sweep][row of its band].
#define SUM(i) (PARKED != 0 ? parked[(i) * THREADS + THREAD] : sums[i])
#define DECAYED_SUM(sweep, r) (SUM((sweep) * BAND + (r)) * decays[FIRST_ROW + (r)])

INLINE void set_sum(BOUND INOUT(float4, sums, VALUE_SUMS), int i, float4 sum) {
    if (PARKED != 0) parked[i * THREADS + THREAD] = sum;
    else sums[i] = sum;
}

#if DOTS
INLINE uint low_bytes(int4 x) {
    uint4 bytes = convert_uint4(x & 255);
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

INLINE void quantize_weights(BOUND int row) {
    int4 steps = convert_int4(as_float4(CELL(row, LANE)) / as_float(heaviest[row]) * WEIGHT_STEPS + 0.5f);
    CELL(row, LANE) = make_uint4(low_bytes((steps - LOW_BYTE_LEAST) >> 8), low_bytes(steps), 0, 0);
}
#endif

// Adds the tile's weighted values to one sweep's sums.
INLINE void add_values(BOUND INOUT(float4, sums, VALUE_SUMS), int sweep, int tile, int end, bool all_seen) {
#if DOTS
    int4 high[BAND], low[BAND];
    UNROLL for (int r = 0; r < BAND; r++) high[r] = low[r] = make_int4(0, 0, 0, 0);
#else
    float4 band[BAND];
    UNROLL for (int r = 0; r < BAND; r++) band[r] = DECAYED_SUM(sweep, r);
#endif
    int d = sweep * VALUE_LANES + VALUE_LANE, start = START_OF(tile);
    int lanes = d < VALUE_QUADS && (PAGES > 1 || start >= 0) ? min(LANES, (end - tile + 3) >> 2) : 0;
    ROLLED for (int lane = VALUE_TEAM; lane < lanes; lane += VALUE_TEAMS) {
        if (PAGES > 1) start = START_OF(tile + 4 * lane);
        if (PAGES > 1 && start < 0) continue;
        Square v = square_at(PASS VALUES_OF(start, modulo(4 * lane, PAGE)) + 4 * d);
#if KV_BITS > 8
        if (!all_seen || tile + TILE > end) {  // a float that no row of the band sees may be anything
            uint4 seen = make_uint4(0, 0, 0, 0);
            ROLLED for (int r = 0; r < BAND; r++) seen |= CELL(FIRST_ROW + r, lane);
            Quad bits = bits_of(-convert_int4(min(seen, 1u)));
            v.x &= bits, v.y &= bits, v.z &= bits, v.w &= bits;
        }
#endif
        UNROLL for (int r = 0; r < BAND; r++) {
#if DOTS
            uint2 weights = CELL(FIRST_ROW + r, lane).xy;
            high[r] += DOTS_WITH(v, weights.x);
            low[r] += DOTS_WITH(v, weights.y);
#else
            band[r] = ADD_DOTS(band[r], v, as_float4(CELL(FIRST_ROW + r, lane)));
#endif
        }
    }
#if DOTS
    float4 band[BAND];
    UNROLL for (int r = 0; r < BAND; r++) {
        float unit = as_float(heaviest[FIRST_ROW + r]) / WEIGHT_STEPS;
        band[r] = convert_float4(high[r] * 256 + low[r]) * unit + DECAYED_SUM(sweep, r);  // 256 keys fit an int
    }
#endif
    UNROLL for (int r = 0; r < BAND; r++) set_sum(PASS sums, sweep * BAND + r, band[r]);
}

// Quad `d` of a row's partial result. The one after the values has its peak and total.
#define PARTIAL(row, d) partials[(partial_index(args, block, SPLIT, row) >> 2) + (d)]

// Joins the threads' totals and sums, with what an earlier dispatch left.
INLINE void store(BOUND Block block, INOUT(float4, sums, VALUE_SUMS), int live_rows) {
    if (THREAD < live_rows) {
        float4 before = args.resume != 0 ? PARTIAL(THREAD, VALUE_QUADS) : make_float4(LOWEST, 0.0f, 0.0f, 0.0f);
        float decay = weight_of(before.x, PEAK_OF(THREAD)), total = before.y * decay;
        ROLLED for (int lane = 0; lane < LANES; lane++) total += totals[THREAD * LANES + lane];
        PARTIAL(THREAD, VALUE_QUADS) = make_float4(PEAK_OF(THREAD), total, 0.0f, 0.0f);
        decays[THREAD] = decay;
    }
    UNROLL for (int sweep = 0; sweep < SWEEPS; sweep++) {
        SYNC();
        UNROLL for (int r = 0; r < BAND; r++)
            cells[(VALUE_TEAM * ROWS + FIRST_ROW + r) * VALUE_LANES + VALUE_LANE] = as_uint4(SUM(sweep * BAND + r));
        SYNC();
        int d = sweep * VALUE_LANES + VALUE_LANE;
        for (int row = over(THREAD, VALUE_LANES); row < live_rows && d < VALUE_QUADS; row += THREADS / VALUE_LANES) {
            float4 sum = args.resume != 0 ? PARTIAL(row, d) * decays[row] : splat4(0.0f);
            for (int team = 0; team < VALUE_TEAMS; team++)
                sum += as_float4(cells[(team * ROWS + row) * VALUE_LANES + VALUE_LANE]);
            PARTIAL(row, d) = sum;
        }
    }
}

KERNEL {
    if (THREAD < BLOCK_WORDS) words[THREAD] = plan[TASK_AT + THREAD];
    SYNC();
    Block block = BLOCK_AT(words, 0);
    bool live = SPLIT < splits_of(block);
    MAY_RETURN_IF(!live)  // the grid is for the longest context, so that it can be replayed
    int first = first_key(args, block), end = end_key(args, block);

    if (live && THREAD < ROWS) {
        int4 described = describe_row(PASS block, THREAD);
#if DOTS
        described.w = as_int(QUERY(block, THREAD, DIM_QUADS).x / 127.0f);
#endif
        rows[THREAD] = described;
        float peak = args.resume != 0 && THREAD < block.rows ? PARTIAL(THREAD, VALUE_QUADS).x : LOWEST;
        earlier_peaks[THREAD] = peak;
        peaks[THREAD] = ordered(as_int(peak));
    }
    look_up_pages(PASS block, first);
    SYNC();
    if (live) load_queries(PASS block);
#if KV_BITS <= 8
    load_scales(PASS first);
#endif
    float4 sums[VALUE_SUMS];
    EACH_OWN(row) totals[row * LANES + LANE] = 0.0f;
    UNROLL for (int i = 0; i < VALUE_SUMS; i++) set_sum(PASS sums, i, splat4(0.0f));
    SYNC();

    for (int tile = first; tile < end; tile += TILE) {
        bool inside = min(tile + TILE, end) - 1 <= rows[0].x && tile > rows[ROWS - 1].x - args.window;
        bool all_seen = args.masked == 0 && (args.window == 0 || inside);
        look_up_pages(PASS BLOCK, tile + TILE);
        multiply_keys(PASS BLOCK, tile);
#if KV_BITS <= 8
        multiply_offsets(PASS BLOCK);
#endif
        SYNC();
        make_logits(PASS tile, end, all_seen);
        SYNC();
        EACH_OWN(row) make_weights(PASS row);
        SYNC();
#if DOTS
        EACH_OWN(row) quantize_weights(PASS row);
        SYNC();
#endif
        if (THREAD < ROWS) earlier_peaks[THREAD] = PEAK_OF(THREAD);
#if KV_BITS <= 8
        load_scales(PASS tile + TILE);
#endif
        UNROLL for (int sweep = 0; sweep < SWEEPS; sweep++) add_values(PASS sums, sweep, tile, end, all_seen);
        SYNC();
    }
    store(PASS BLOCK, sums, SPLIT < splits_of(BLOCK) ? BLOCK.rows : 0);
}
