// Rearrange Q, K and V, which arrive as float (tokens, heads, dim): queries into `queries`, keys and values
// into their pages. Queries and keys are turned and smoothed on the way, and int8 follows
// edgeattn/plugin/records.py. For an int4 cache, a build with ROTATES also rotates all three.
//
// The grid is (tasks + groups of four query rows, 1, kv heads). A task is four slots of a page, because
// those share the values' quads. Each of a group's four members, a token or a row, has LANES threads.

#include "attention.h"

CONSTANT(2, QUADS)  // room for a key, which only int8 needs, and with ROTATES for a value

#define LANES (THREADS / 4)
#define MEMBER over(THREAD, LANES)
#define LANE modulo(THREAD, LANES)

#define PITCH(heads, dim) (args.pitch != 0 ? args.pitch : (heads) * (dim))

#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float, qkv) writes(2, Quad, pages) writes(3, float4, queries)
#define LOCALS(array)                                                                              \
    array(int, words, 5) array(int, peaks, 4) array(int, value_peaks, 4) array(int, has_offset, 1) \
    array(float, products, THREADS) array(float, norms, THREADS) array(float4, vectors, 5 * QUADS)
#define OWN(d) vectors[MEMBER * QUADS + (d)]
#define OFFSET(d) vectors[4 * QUADS + (d)]
DECLARE

// A member's quad, or a value's channel. What is rotated has been put into `vectors` first.
#ifdef ROTATES
#include "hadamard.h"
#define READY(d, plain) OWN(d)
#define VALUE(task, member, channel) element(vectors[(member) * QUADS + ((channel) >> 2)], channel)
#else
#define signs_of(d) 1.0f
#define READY(d, plain) (plain)
#define VALUE(task, member, channel) value_at(PASS task.token + task.slot + (member), channel)
#endif

// Mirrors edgeattn.gpu.plan.Append.
STRUCT(Task) {
    int start;       // of the page's head
    int first, end;  // the slots that the page gets in this step
    int slot;        // the first of this task's four
    int token;       // in `qkv`, of slot 0
};

INLINE float turned_channel(BOUND int at, int angles_at, int channel) {
    if (channel >= args.head_dim) return 0.0f;
    if (channel >= 2 * args.pairs) return qkv[at + channel];
    bool second = args.interleaved != 0 ? channel % 2 == 1 : channel >= args.pairs;
    int pair = args.interleaved != 0 ? channel / 2 : channel - (second ? args.pairs : 0);
    int apart = args.interleaved != 0 ? 1 : args.pairs;
    float other = second ? qkv[at + channel - apart] : -qkv[at + channel + apart];
    float cosine = as_float(plan[angles_at + pair]), sine = as_float(plan[angles_at + args.pairs + pair]);
    return fma(qkv[at + channel], cosine, other * sine);
}

// Turned, and then times the smoothing factors to this power: 1 for a query, -1 for a key.
INLINE float4 turned_quad(BOUND int at, int angles_at, int d, int power) {
    int own = (args.layer * args.kv_heads + KV_HEAD) * DIM_QUADS + d;
    int exponents = args.smoothing_at != 0 ? plan[args.smoothing_at + own] : 0x7f7f7f7f;
    float x[4];
    UNROLL for (int i = 0; i < 4; i++) {
        int exponent = (((exponents >> (8 * i)) & 0xff) - 127) * power;
        x[i] = turned_channel(PASS at, angles_at, 4 * d + i) * as_float((127 + exponent) << 23);
    }
    return FLOATS_AT(x, 0) * signs_of(d);
}

INLINE float4 query_quad(BOUND int row, int d) {
    int token = row / GROUP_SIZE, head = KV_HEAD * GROUP_SIZE + row % GROUP_SIZE;
    int at = args.q_at + token * PITCH(args.heads, args.head_dim) + head * args.head_dim;
    return turned_quad(PASS at, args.q_angles_at + token * 2 * args.pairs, d, 1);
}

INLINE float4 key_quad(BOUND int token, int d) {
    int at = args.k_at + token * PITCH(args.kv_heads, args.head_dim) + KV_HEAD * args.head_dim;
    return turned_quad(PASS at, args.k_angles_at + token * 2 * args.pairs, d, -1);
}

INLINE float value_at(BOUND int token, int channel) {
    return qkv[args.v_at + token * PITCH(args.kv_heads, args.value_dim) + KV_HEAD * args.value_dim + channel];
}

INLINE void rearrange_q(BOUND int row) {
    int peak = 0;
    for (int d = LANE; d < DIM_QUADS; d += LANES) {
        float4 q = READY(d, query_quad(PASS row, d)) * args.scale;
        queries[query_index(args, d, row)] = q;
        peak = max(peak, peak_of(q));
    }
    atomic_raise(peaks[MEMBER], peak);
}

#if KV_BITS == 8
#define STORED (-1)

INLINE int skip_padding(BOUND Task task, int slot) {
    while (args.padding_at != 0 && slot < task.end &&
           plan[args.padding_at + (task.token + slot) * args.kv_heads + KV_HEAD] != 0)
        slot++;
    return slot;
}

INLINE float sum_of_norms(BOUND int count) {
    float norm = 0.0f;
    for (int i = 0; i < count; i++) norm += norms[i];
    return norm;
}

// The page's offset into OFFSET. Returns the slot whose key it is: STORED if an earlier step chose it, and
// `end` if there is none yet. Every task of the page finds the same, so none waits for another.
INLINE int find_offset(BOUND Task task) {
    for (int old = THREAD; task.start >= 0 && old < task.first; old += THREADS)
        if (magnitude(as_float(pages[task.start + KEY_WEIGHTS + old])) != 0) atomic_raise(has_offset[0], 1);
    SYNC();

    int source = task.start < 0 ? task.end : has_offset[0] != 0 ? STORED : skip_padding(PASS task, task.first);
    bool found;
    do {
        bool candidate = source != STORED && source < task.end;
        float norm = 0.0f;
        for (int d = THREAD; task.start >= 0 && d < DIM_QUADS; d += THREADS) {
            float4 x = source == STORED ? OFFSET_QUAD(task.start, d) : splat4(0.0f);
            if (candidate) x = key_quad(PASS task.token + source, d);
            OFFSET(d) = x;
            norm = add_dot(norm, x, x);
        }
        norms[THREAD] = norm;
        SYNC();
        norm = candidate ? sum_of_norms(PASS min(DIM_QUADS, THREADS)) : 1.0f;
        found = is_usable(norm);
        if (!found) source = skip_padding(PASS task, source + 1);
        SYNC();
    } while (!found);
#ifdef ROTATES
    hadamard(PASS 4 * QUADS, args.head_dim, task.start >= 0 && source != STORED, THREAD, THREADS);
    float rotated = 0.0f;  // the norm again, with the bits that a later step will find
    for (int d = THREAD; task.start >= 0 && d < DIM_QUADS; d += THREADS)
        rotated = add_dot(rotated, OFFSET(d), OFFSET(d));
    norms[THREAD] = rotated;
#endif
    return source;
}

INLINE float in_steps(float x, float scale) { return is_finite(scale) && scale > 0.0f ? x / scale : 0.0f; }

INLINE void raise_value_peak(BOUND Task task, bool mine) {
    int peak = 0;
    for (int channel = LANE; mine && channel < args.value_dim; channel += LANES)
        peak = max(peak, magnitude(VALUE(task, MEMBER, channel)));
    atomic_raise(value_peaks[MEMBER], peak);
}

// Every thread of a group calls this, for its barriers. Only those with `mine` have a token.
INLINE void rearrange_k(BOUND Task task, bool mine) {
    int slot = task.slot + MEMBER, token = task.token + slot, quads = mine ? DIM_QUADS : 0;
    int source = find_offset(PASS task);
    float product = 0.0f;
    for (int d = LANE; d < quads; d += LANES) {
        OWN(d) = READY(d, key_quad(PASS token, d));
        product = add_dot(product, OWN(d), OFFSET(d));
    }
    products[THREAD] = product;
#ifndef ROTATES
    raise_value_peak(PASS task, mine);
#endif
    SYNC();

    float norm = mine ? sum_of_norms(PASS min(DIM_QUADS, THREADS)) : 0.0f;
    product = 0.0f;
    for (int i = 0; mine && i < LANES; i++) product += products[MEMBER * LANES + i];
    float weight = slot >= source && norm > 0.0f ? product / norm : 0.0f;
    if (!is_finite(weight)) weight = 0.0f;
    for (int d = LANE; d < quads; d += LANES) {
        OWN(d) -= weight * OFFSET(d);
        atomic_raise(peaks[MEMBER], peak_of(OWN(d)));
    }
    SYNC();

    float scale = as_float(peaks[MEMBER]) / 127.0f;
    for (int d = LANE; d < quads; d += LANES) {
        float4 k = OWN(d);
        k = make_float4(in_steps(k.x, scale), in_steps(k.y, scale),
                        in_steps(k.z, scale), in_steps(k.w, scale));
        pages[task.start + d * PAGE + slot] = narrow(k);
        if (source != STORED && slot == task.first) {
            int at = task.start + KEY_OFFSET + 4 * d;
            pages[at] = as_uint(OFFSET(d).x);
            pages[at + 1] = as_uint(OFFSET(d).y);
            pages[at + 2] = as_uint(OFFSET(d).z);
            pages[at + 3] = as_uint(OFFSET(d).w);
        }
    }
    if (mine && LANE == 0) {
        pages[task.start + KEY_SCALES + slot] = as_uint(scale);
        pages[task.start + KEY_WEIGHTS + slot] = as_uint(weight);
        pages[task.start + VALUE_SCALES + slot] = as_uint(as_float(value_peaks[MEMBER]) / 127.0f);
    }
}
#else
INLINE void rearrange_k(BOUND Task task, bool mine) {
    int slot = task.slot + MEMBER;
    for (int d = LANE; mine && d < DIM_QUADS; d += LANES)
        pages[task.start + d * PAGE + slot] = narrow(key_quad(PASS task.token + slot, d));
    SYNC();
}
#endif

INLINE void rearrange_v(BOUND Task task) {
    int fresh[4];
    float scales[4];
    UNROLL for (int i = 0; i < 4; i++) {
        fresh[i] = task.slot + i >= task.first && task.slot + i < task.end ? -1 : 0;
        scales[i] = KV_BITS == 8 ? as_float(value_peaks[i]) / 127.0f : 1.0f;
    }
    Quad replaced = bits_of(INTS_AT(fresh, 0));
    for (int channel = THREAD; channel < args.value_dim; channel += THREADS) {
        float v[4];
        UNROLL for (int i = 0; i < 4; i++) {
            v[i] = fresh[i] != 0 ? VALUE(task, i, channel) : 0.0f;
#if KV_BITS == 8
            v[i] = in_steps(v[i], scales[i]);
#endif
        }
        int at = VALUES_OF(task.start, task.slot) + channel;
        pages[at] = (pages[at] & ~replaced) | (narrow(FLOATS_AT(v, 0)) & replaced);
    }
}

#ifdef ROTATES
// The values go all the way to their page, which leaves `vectors` to the keys or the queries.
INLINE void rotate_all(BOUND Task task, bool mine, int row, bool has_row) {
    int token = task.token + task.slot + MEMBER;
    for (int d = LANE; mine && d < VALUE_QUADS; d += LANES) {
        float v[4];
        UNROLL for (int i = 0; i < 4; i++) v[i] = 4 * d + i < args.value_dim ? value_at(PASS token, 4 * d + i) : 0.0f;
        OWN(d) = FLOATS_AT(v, 0) * signs_of(d);
    }
    hadamard(PASS MEMBER * QUADS, args.value_dim, mine, LANE, LANES);
    raise_value_peak(PASS task, mine);
    SYNC();
    if (task.start >= 0) rearrange_v(PASS task);
    SYNC();
    for (int d = LANE; (mine || has_row) && d < DIM_QUADS; d += LANES)
        OWN(d) = mine ? key_quad(PASS token, d) : query_quad(PASS row, d);
    hadamard(PASS MEMBER * QUADS, args.head_dim, mine || has_row, LANE, LANES);
}
#endif

KERNEL {
    bool appends = GROUP(0) < args.tasks;
    if (THREAD < 5) words[THREAD] = appends ? plan[args.tasks_at + 5 * GROUP(0) + THREAD] : -1;
    if (THREAD < 4) peaks[THREAD] = value_peaks[THREAD] = 0;
    if (THREAD == 0) has_offset[0] = 0;
    SYNC();

    int row = 4 * (GROUP(0) - args.tasks) + MEMBER;
    bool has_row = !appends && row < args.query_rows;
    Task task = {head_start(args, words[0], KV_HEAD), words[1], words[2], words[3], words[4]};
    int slot = task.slot + MEMBER;
    bool mine = task.start >= 0 && slot >= task.first && slot < task.end;
#ifdef ROTATES
    rotate_all(PASS task, mine, row, has_row);
#endif
    if (has_row) rearrange_q(PASS row);
    rearrange_k(PASS task, mine);
#ifndef ROTATES
    if (task.start >= 0) rearrange_v(PASS task);
#endif
    if (has_row && LANE == 0)
        queries[query_index(args, DIM_QUADS, row)] = splat4(as_float(peaks[MEMBER]));
}
