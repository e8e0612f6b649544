// The gated delta rule. The columns of a head's state S do not depend on each other, so a group takes COLUMNS of them
// through all of a span's tokens, in registers. The grid is (groups of columns, value heads, spans).
//
//                  COLUMNS
//               +-----------+
//     split 0   | 0  1  2 ..|    A thread has 4 * QUADS keys of one column.
//     split 1   | ..        |    Sums down a column go through local memory.
//               +-----------+
//
// With q and k as they come, and their norms as factors, a token is
//
//     change = beta * (v - decay * (k @ S) / |k|) / |k|
//     result = scale / |q| * (decay * (q @ S) + (q @ k) * change)
//     S = decay * S + outer(k, change)
//
// Both products are with the old S, so a token needs one barrier.

#include "activation.h"
#include "recurrent.h"
#include "vectors.h"

CONSTANT(0, THREADS)
CONSTANT(1, SPLITS)
CONSTANT(2, QUADS)
CONSTANT(3, TILE)  // tokens whose queries and keys are in local memory at once
DERIVED(COLUMNS, THREADS / SPLITS)
DERIVED(KEY_QUADS, SPLITS * QUADS)
#define KEY(i) ((i) / 4 * 4 * SPLITS + (i) % 4)  // of a thread's number i, counted from its first

// Mirrors edgeattn.gpu.model.recurrent.
STRUCT(Args) {
    int spans_at, slot_floats;
    int key_heads, value_heads, key_dim, value_dim;
    float epsilon, scale;
};

// `weights` has each head's decay_scale, and then each one's decay_bias.
#define BUFFERS(reads, writes)                                                                    \
    reads(0, int, words) reads(1, float, x) reads(2, float, gates) reads(3, float, weights)       \
    writes(4, float, states) writes(5, float, y)
// `factors` has for each token (decay, beta / |k|, decay / |k|, 0) and (decay, q @ k, 0, 0) * scale / |q|.
#define LOCALS(array)                                                                             \
    array(float4, queries, TILE * KEY_QUADS) array(float4, keys, TILE * KEY_QUADS)                \
    array(float4, norms, TILE * SPLITS) array(float4, factors, 2 * TILE) array(float2, sums, 2 * THREADS)
DECLARE

// Near 1, a device's log is too coarse for a head that forgets slowly.
INLINE float softplus(float a) {
    float e = exp(fmax(-fmax(a, -a), -80.0f));
    return fmax(a, 0.0f) + (e < 0.03f ? e * (1.0f - e * (0.5f - e * (1.0f / 3 - e * 0.25f))) : log(1.0f + e));
}

// Where a value head begins in a row of x. After the last one, the next row does.
INLINE int values_at(BOUND int head) { return 2 * args.key_heads * args.key_dim + head * args.value_dim; }

// Four numbers of the query or key that begins at `at`, with zeros past its end.
INLINE float4 quad_of_x(BOUND int at, int index) {
    int first = 4 * index, last = args.key_dim - 1;
    float4 found = make_float4(x[at + min(first, last)], x[at + min(first + 1, last)], x[at + min(first + 2, last)],
                               x[at + min(first + 3, last)]);
    return make_float4(first <= last ? found.x : 0.0f, first + 1 <= last ? found.y : 0.0f,
                       first + 2 <= last ? found.z : 0.0f, first + 3 <= last ? found.w : 0.0f);
}

// Fills `queries`, `keys` and `factors` for these rows.
INLINE void stage(BOUND int first, int count) {
    int head = GROUP(1), head_at = head / (args.value_heads / args.key_heads) * args.key_dim;
    SYNC();
    ROLLED for (int i = THREAD; i < count * KEY_QUADS; i += THREADS) {
        int at = (first + i / KEY_QUADS) * values_at(PASS args.value_heads) + head_at;
        queries[i] = quad_of_x(PASS at, i % KEY_QUADS);
        keys[i] = quad_of_x(PASS at + args.key_heads * args.key_dim, i % KEY_QUADS);
    }
    SYNC();
    ROLLED for (int i = THREAD; i < count * SPLITS; i += THREADS) {
        float4 part = splat4(0.0f);
        ROLLED for (int j = i * QUADS; j < (i + 1) * QUADS; j++)
            part += make_float4(dot(queries[j], queries[j]), dot(keys[j], keys[j]), dot(queries[j], keys[j]), 0.0f);
        norms[i] = part;
    }
    SYNC();
    if (THREAD < count) {
        float4 whole = splat4(0.0f);
        ROLLED for (int i = 0; i < SPLITS; i++) whole += norms[THREAD * SPLITS + i];
        int at = (first + THREAD) * 2 * args.value_heads + head;
        float decay = exp(fmax(weights[head] * softplus(gates[at] + weights[args.value_heads + head]), -80.0f));
        float by_q = args.scale * rsqrt(whole.x + args.epsilon), by_k = rsqrt(whole.y + args.epsilon);
        factors[2 * THREAD] = make_float4(decay, sigmoid(gates[at + args.value_heads]) * by_k, decay * by_k, 0.0f);
        factors[2 * THREAD + 1] = make_float4(decay * by_q, whole.z * by_q, 0.0f, 0.0f);
    }
    SYNC();
}

KERNEL {
    READ_SPAN(span, args.spans_at + 4 * GROUP(2));
    int head = GROUP(1), split = THREAD / COLUMNS, lane = THREAD % COLUMNS, wanted = GROUP(0) * COLUMNS + lane;
    // A thread past the last column still meets the barriers, and writes nothing.
    bool live = wanted < args.value_dim;
    int column = min(wanted, args.value_dim - 1), own_keys = args.key_dim - 4 * split;
    int state_at = (head * args.key_dim + 4 * split) * args.value_dim + column;

    // Past the last key, the state repeats that one's row. There it meets only zeros.
    float state[4 * QUADS];
    UNROLL for (int i = 0; i < 4 * QUADS; i++) state[i] = 0.0f;
    if (span.source >= 0) {
        int at = span.source * args.slot_floats + state_at;
        UNROLL for (int i = 0; i < 4 * QUADS; i++) state[i] = states[at + min(KEY(i), own_keys - 1) * args.value_dim];
    }

    for (int first = span.first; first < span.first + span.rows; first += TILE) {
        int count = min(TILE, span.first + span.rows - first);
        stage(PASS first, count);
        ROLLED for (int token = 0; token < count; token++) {
            // Tokens take the halves of `sums` in turn, so that none is written while it is still read.
            int own = token * KEY_QUADS + split, sums_at = token % 2 * THREADS;
            float v = x[(first + token) * values_at(PASS args.value_heads) + values_at(PASS head) + column];
            float2 sum = make_float2(0.0f, 0.0f);
            UNROLL for (int i = 0; i < QUADS; i++) {
                float4 s = FLOATS_AT(state, 4 * i);
                sum = make_float2(add_dot(sum.x, keys[own + i * SPLITS], s), add_dot(sum.y, queries[own + i * SPLITS], s));
            }
            sums[sums_at + THREAD] = sum;
            SYNC();
            sum = sums[sums_at + lane];
            UNROLL for (int i = 1; i < SPLITS; i++) sum += sums[sums_at + i * COLUMNS + lane];

            float4 by = factors[2 * token];
            float change = by.y * (v - by.z * sum.x);
            if (split == 0 && live)
                y[((first + token) * args.value_heads + head) * args.value_dim + column] =
                    factors[2 * token + 1].x * sum.y + factors[2 * token + 1].y * change;
            UNROLL for (int i = 0; i < QUADS; i++) {
                float4 s = by.x * FLOATS_AT(state, 4 * i) + keys[own + i * SPLITS] * change;
                state[4 * i] = s.x, state[4 * i + 1] = s.y, state[4 * i + 2] = s.z, state[4 * i + 3] = s.w;
            }
        }
    }

    SYNC_ALL();  // the target may be the source, of which several threads have read the last row and column
    int at = span.target * args.slot_floats + state_at;
    UNROLL for (int i = 0; i < 4 * QUADS; i++)
        if (live && KEY(i) < own_keys) states[at + KEY(i) * args.value_dim] = state[i];
}
