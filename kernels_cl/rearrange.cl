// Rearrange Q, K and V, which arrive as float (tokens, heads, dim): queries into `queries`, keys and values
// into their pages. Queries and keys are turned and smoothed on the way, and int8 follows
// edgeattn/plugin/records.py.
//
// The grid is (tasks + groups of four query rows, 1, kv heads). A task is four slots of a page, because
// those share the values' quads. Each of a group's four members, a token or a row, has LANES threads.

#include "attention.h"

#define LANES (THREADS / 4)
#define MEMBER (THREAD / LANES)
#define LANE (THREAD % LANES)

#define PITCH(heads, dim) (args.pitch != 0 ? args.pitch : (heads) * (dim))

#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float, qkv) writes(2, Quad, pages) writes(3, float4, queries)
#define LOCALS(array)                                                                            \
    array(int, words, 5) array(float, products, THREADS) array(float, norms, THREADS)            \
    array(int, peaks, THREADS) array(int, value_peaks, THREADS) array(int, weighted, THREADS)
DECLARE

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
INLINE float4 turned_quad(BOUND int at, int angles_at, int quad, int power) {
    int own = (args.layer * args.kv_heads + KV_HEAD) * DIM_QUADS + quad;
    int exponents = args.smoothing_at != 0 ? plan[args.smoothing_at + own] : 0x7f7f7f7f;
    float x[4];
    for (int i = 0; i < 4; i++) {
        int exponent = (((exponents >> (8 * i)) & 0xff) - 127) * power;
        x[i] = turned_channel(PASS at, angles_at, 4 * quad + i) * as_float((127 + exponent) << 23);
    }
    return FLOATS_AT(x, 0);
}

INLINE float4 key_quad(BOUND int token, int quad) {
    int at = args.k_at + token * PITCH(args.kv_heads, args.head_dim) + KV_HEAD * args.head_dim;
    return turned_quad(PASS at, args.k_angles_at + token * 2 * args.pairs, quad, -1);
}

INLINE float value_at(BOUND int token, int channel) {
    return qkv[args.v_at + token * PITCH(args.kv_heads, args.value_dim) + KV_HEAD * args.value_dim + channel];
}

// As integers, magnitudes order as floats do, and a NaN wins.
INLINE int magnitude(float x) { return as_int(x) & 0x7fffffff; }
INLINE int peak_of(float4 x) {
    return max(max(magnitude(x.x), magnitude(x.y)), max(magnitude(x.z), magnitude(x.w)));
}
INLINE bool is_finite(float x) { return magnitude(x) < 0x7f800000; }

INLINE float member_peak(BOUND int member, bool of_values) {
    int peak = 0;
    for (int i = member * LANES; i < (member + 1) * LANES; i++)
        peak = max(peak, of_values ? value_peaks[i] : peaks[i]);
    return as_float(peak);
}

INLINE void rearrange_q(BOUND int row) {
    int token = row / GROUP_SIZE, head = KV_HEAD * GROUP_SIZE + row % GROUP_SIZE, peak = 0;
    int at = args.q_at + token * PITCH(args.heads, args.head_dim) + head * args.head_dim;
    for (int quad = LANE; quad < DIM_QUADS; quad += LANES) {
        float4 q = turned_quad(PASS at, args.q_angles_at + token * 2 * args.pairs, quad, 1) * args.scale;
        queries[query_index(args, quad, row)] = q;
        peak = max(peak, peak_of(q));
    }
    peaks[THREAD] = peak;
}

#if KV_BITS == 8
#define STORED (-1)

// The slot whose key is the page's offset: STORED if an earlier step chose it, `end` if there is none yet.
// Every task of the page finds the same, so none waits for another.
INLINE int offset_slot(BOUND Task task) {
    for (int i = 0; i < THREADS; i++)
        if (weighted[i] != 0) return STORED;
    int slot = task.first;
    for (; slot < task.end; slot++) {
        int token = task.token + slot;
        if (args.padding_at != 0 && plan[args.padding_at + token * args.kv_heads + KV_HEAD] != 0) continue;
        float norm = 0.0f;
        for (int quad = 0; quad < DIM_QUADS; quad++) {
            float4 key = key_quad(PASS token, quad);
            norm = add_dot(norm, key, key);
        }
        if (is_finite(norm) && norm > 1e-30f && norm < 1e30f) break;
    }
    return slot;
}

INLINE float4 offset_quad(BOUND Task task, int source, int quad) {
    if (source == STORED) return OFFSET_QUAD(task.start, quad);
    return source < task.end ? key_quad(PASS task.token + source, quad) : splat4(0.0f);
}

INLINE float in_steps(float x, float scale) { return is_finite(scale) && scale > 0.0f ? x / scale : 0.0f; }

// Every thread of a group calls this, for its barriers. Only those with `mine` have a token.
INLINE void rearrange_k(BOUND Task task, bool mine) {
    int slot = task.slot + MEMBER, token = task.token + slot;
    int found = 0;
    for (int old = THREAD; task.start >= 0 && old < task.first; old += THREADS)
        found |= magnitude(as_float(pages[task.start + KEY_WEIGHTS + old]));
    weighted[THREAD] = found;
    SYNC();

    // A lane keeps its quads of the key and of the offset.
    float4 key[128 / LANES], offset[128 / LANES];
    int quads = mine ? (DIM_QUADS - LANE + LANES - 1) / LANES : 0;
    int source = quads > 0 ? offset_slot(PASS task) : STORED;
    float product = 0.0f, norm = 0.0f;
    for (int i = 0; i < quads; i++) {
        key[i] = key_quad(PASS token, LANE + i * LANES);
        offset[i] = offset_quad(PASS task, source, LANE + i * LANES);
        product = add_dot(product, key[i], offset[i]);
        norm = add_dot(norm, offset[i], offset[i]);
    }
    products[THREAD] = product;
    norms[THREAD] = norm;
    SYNC();

    product = norm = 0.0f;
    for (int i = MEMBER * LANES; i < (MEMBER + 1) * LANES; i++) {
        product += products[i];
        norm += norms[i];
    }
    float weight = slot >= source && norm > 0.0f ? product / norm : 0.0f;
    if (!is_finite(weight)) weight = 0.0f;
    int peak = 0, value_peak = 0;
    for (int i = 0; i < quads; i++) {
        key[i] -= weight * offset[i];
        peak = max(peak, peak_of(key[i]));
    }
    for (int channel = LANE; mine && channel < args.value_dim; channel += LANES)
        value_peak = max(value_peak, magnitude(value_at(PASS token, channel)));
    if (mine) peaks[THREAD] = peak;
    value_peaks[THREAD] = value_peak;
    SYNC();

    float scale = mine ? member_peak(PASS MEMBER, false) / 127.0f : 0.0f;
    for (int i = 0; i < quads; i++) {
        int quad = LANE + i * LANES, at = task.start + KEY_OFFSET + 4 * quad;
        float4 k = key[i];
        k = make_float4(in_steps(k.x, scale), in_steps(k.y, scale),
                        in_steps(k.z, scale), in_steps(k.w, scale));
        pages[task.start + quad * PAGE + slot] = narrow(k);
        if (source != STORED && slot == task.first) {
            pages[at] = as_uint(offset[i].x);
            pages[at + 1] = as_uint(offset[i].y);
            pages[at + 2] = as_uint(offset[i].z);
            pages[at + 3] = as_uint(offset[i].w);
        }
    }
    if (mine && LANE == 0) {
        pages[task.start + KEY_SCALES + slot] = as_uint(scale);
        pages[task.start + KEY_WEIGHTS + slot] = as_uint(weight);
        pages[task.start + VALUE_SCALES + slot] = as_uint(member_peak(PASS MEMBER, true) / 127.0f);
    }
}
#else
INLINE void rearrange_k(BOUND Task task, bool mine) {
    int slot = task.slot + MEMBER;
    for (int quad = LANE; mine && quad < DIM_QUADS; quad += LANES)
        pages[task.start + quad * PAGE + slot] = narrow(key_quad(PASS task.token + slot, quad));
    SYNC();
}
#endif

// All bits of the elements that are -1 in `chosen`.
INLINE Quad bits_of(int4 chosen) {
#if KV_BITS == 8
    return pack_bytes(chosen);
#elif KV_BITS == 16
    uint4 low = convert_uint4(chosen & 0xffff);
    return make_uint2(low.x | low.y << 16, low.z | low.w << 16);
#else
    return convert_uint4(chosen);
#endif
}

INLINE void rearrange_v(BOUND Task task) {
    int fresh[4];
    float scales[4];
    for (int i = 0; i < 4; i++) {
        fresh[i] = task.slot + i >= task.first && task.slot + i < task.end ? -1 : 0;
        scales[i] = KV_BITS == 8 ? member_peak(PASS i, true) / 127.0f : 1.0f;
    }
    Quad replaced = bits_of(INTS_AT(fresh, 0));
    for (int channel = THREAD; channel < args.value_dim; channel += THREADS) {
        float v[4];
        for (int i = 0; i < 4; i++) {
            v[i] = fresh[i] != 0 ? value_at(PASS task.token + task.slot + i, channel) : 0.0f;
#if KV_BITS == 8
            v[i] = in_steps(v[i], scales[i]);
#endif
        }
        int at = task.start + VALUES + task.slot / 4 * args.value_dim + channel;
        pages[at] = (pages[at] & ~replaced) | (narrow(FLOATS_AT(v, 0)) & replaced);
    }
}

KERNEL {
    bool appends = GROUP(0) < args.tasks;
    if (THREAD < 5) words[THREAD] = appends ? plan[args.tasks_at + 5 * GROUP(0) + THREAD] : -1;
    int row = 4 * (GROUP(0) - args.tasks) + MEMBER;
    bool has_row = !appends && row < args.query_rows;
    if (has_row) rearrange_q(PASS row);
    SYNC();

    Task task = {head_start(args, words[0], KV_HEAD), words[1], words[2], words[3], words[4]};
    int slot = task.slot + MEMBER;
    rearrange_k(PASS task, task.start >= 0 && slot >= task.first && slot < task.end);
    if (task.start >= 0) rearrange_v(PASS task);
    if (has_row && LANE == 0)
        queries[query_index(args, DIM_QUADS, row)] = splat4(member_peak(PASS MEMBER, false));
}
