// The convolution and the gated delta rule, on any instruction set's vectors. recurrent.c cuts them into
// tasks.
//
// Each lane has a column to itself, and adds its terms in one order, token by token. So neither a result nor
// the state depends on how tokens were cut into steps, or columns into tasks.
#include "program.h"

INLINE void convolve_vector(const convolve_call *c, int64_t at, int64_t count) {
    prefetch(c->rows[c->taps - 1] + at, 4 * c->weights.stride); // the next token's
    floats sum = {0};
    for (int64_t tap = 0; tap < c->taps; tap++) {
        const floats weight = load_some(c->weights.data + tap * c->weights.stride + at, count);
        sum = multiply_add(weight, load_some(c->rows[tap] + at, count), sum);
    }
    store_some(c->out + at, sum, count);
}

static void convolve(const convolve_call *c) {
    int64_t at = 0;
    for (; at + LANES <= c->columns; at += LANES) convolve_vector(c, at, LANES);
    if (at < c->columns) convolve_vector(c, at, c->columns - at);
}

// The columns of a head's state S do not affect each other. So a strip of them takes all the tokens before
// the next strip starts, and stays in the first cache meanwhile. A token is one pass down the strip:
//
//   correction = beta * (v - decay * recalled)
//   for each row i
//       S[i] = decay * S[i] + k[i] * correction
//       result += q[i] * S[i]
//       recalled += the next token's k[i] * S[i]
enum { STRIP_VECTORS = LANES == 4 ? 4 : 2, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    floats of[STRIP_VECTORS];
} strip_row;

INLINE floats corrected(delta_gates gates, floats recalled, floats v) {
    return multiply_add(splat(-gates.recall), recalled, v) * gates.write;
}

// Of the first `count` columns. The others are zeros.
INLINE strip_row load_strip_row(const float *from, int64_t count) {
    strip_row row = {0};
    if (count == STRIP)
        UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) row.of[j] = load(from + j * LANES);
    else
        memcpy(&row, from, (size_t)count * sizeof *from);
    return row;
}

INLINE void store_strip_row(float *to, strip_row row, int64_t count) {
    if (count == STRIP)
        UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) store(to + j * LANES, row.of[j]);
    else
        memcpy(to, &row, (size_t)count * sizeof *to);
}

// Columns `first` to `first + count`. The source is read once, and the target written once.
INLINE void delta_rule_strip(const delta_call *c, int64_t first, int64_t count) {
    const int64_t key_dim = c->key_dim, value_dim = c->value_dim, stride = c->x_stride;
    strip_row strip[MAX_STATE_DIM], recalled = {0};
    for (int64_t i = 0; i < key_dim; i++) {
        const strip_row s =
            c->source ? load_strip_row(c->source + i * value_dim + first, count) : (strip_row){0};
        UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) {
            strip[i].of[j] = s.of[j];
            recalled.of[j] = multiply_add(splat(c->k[i]), s.of[j], recalled.of[j]);
        }
    }
    for (int64_t token = 0; token < c->tokens; token++) {
        const delta_gates gates = c->gates[token * c->gates_stride];
        const float *q = c->q + token * stride, *k = c->k + token * stride,
                    *v = c->v + token * stride + first;
        const float *next_k = token + 1 < c->tokens ? k + stride : k;
        for (int64_t i = 0; i < key_dim; i += 16)
            prefetch(q + i, 4 * stride), prefetch(next_k + i, 4 * stride);
        prefetch(v, 4 * stride), prefetch(v + count - 1, 4 * stride);

        strip_row correction = load_strip_row(v, count), result = {0};
        UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) {
            correction.of[j] = corrected(gates, recalled.of[j], correction.of[j]);
            recalled.of[j] = splat(0);
        }
        for (int64_t i = 0; i < key_dim; i++)
            UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) {
                const floats s = multiply_add(splat(k[i]), correction.of[j], strip[i].of[j] * gates.decay);
                strip[i].of[j] = s;
                result.of[j] = multiply_add(splat(q[i]), s, result.of[j]);
                recalled.of[j] = multiply_add(splat(next_k[i]), s, recalled.of[j]);
            }
        UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) result.of[j] *= gates.read;
        store_strip_row(c->out + token * c->out_stride + first, result, count);
    }
    for (int64_t i = 0; i < key_dim; i++) {
        float *to = c->target + i * value_dim + first;
        if (count == STRIP && value_dim % PANEL == 0)
            UNROLLED_FOR (int j = 0; j < STRIP_VECTORS; j++) store_streaming(to + j * LANES, strip[i].of[j]);
        else
            store_strip_row(to, strip[i], count);
    }
}

// A decode is bound by memory, which is fastest from front to back. So one token goes row by row, through
// the same arithmetic. Each of its two passes prefetches half of the next head.
static void delta_rule_token(const delta_call *given) {
    const delta_call c = *given; // which no store below can change
    const int64_t size = c.key_dim * c.value_dim, vectors = c.value_dim / LANES;
    const delta_gates gates = *c.gates;
    floats correction[MAX_STATE_DIM / LANES], result[MAX_STATE_DIM / LANES];
    for (int64_t j = 0; j < vectors; j++) correction[j] = result[j] = splat(0);
    for (int64_t i = 0, at = 0; i < c.key_dim; i++)
        for (int64_t j = 0; j < vectors; j += PANEL_VECTORS, at += PANEL) {
            prefetch(c.source, 4 * size + 2 * at);
            UNROLLED_FOR (int n = 0; n < PANEL_VECTORS; n++)
                correction[j + n] =
                    multiply_add(splat(c.k[i]), load(c.source + at + n * LANES), correction[j + n]);
        }
    for (int64_t j = 0; j < vectors; j++)
        correction[j] = corrected(gates, correction[j], load(c.v + j * LANES));
    for (int64_t i = 0, at = 0; i < c.key_dim; i++) {
        const floats q = splat(c.q[i]), k = splat(c.k[i]);
        for (int64_t j = 0; j < vectors; j += PANEL_VECTORS, at += PANEL) {
            prefetch(c.source, 6 * size + 2 * at);
            UNROLLED_FOR (int n = 0; n < PANEL_VECTORS; n++) {
                const floats s =
                    multiply_add(k, correction[j + n], load(c.source + at + n * LANES) * gates.decay);
                store_streaming(c.target + at + n * LANES, s);
                result[j + n] = multiply_add(q, s, result[j + n]);
            }
        }
    }
    for (int64_t j = 0; j < vectors; j++) store(c.out + j * LANES, result[j] * gates.read);
}

static void delta_rule_strips(const delta_call *given) {
    const delta_call c = *given;
    for (int64_t at = 0; c.source && at < c.key_dim * c.value_dim; at += PANEL) prefetch(c.source + at, 0);
    int64_t first = 0;
    for (; first + STRIP <= c.value_dim; first += STRIP) delta_rule_strip(&c, first, STRIP);
    if (first < c.value_dim) delta_rule_strip(&c, first, c.value_dim - first);
}

static void delta_rule(const delta_call *c) {
    (c->tokens == 1 && c->source && c->value_dim % PANEL == 0 ? delta_rule_token : delta_rule_strips)(c);
    finish_streaming();
}

static const struct recurrent_kernels recurrent = {convolve, delta_rule};
