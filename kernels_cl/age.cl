// Full int8 pages into 4 bits. edgeattn/plugin/ageing.py is the same in NumPy, and says why.
// A group takes one kv head of one page. Its threads share the tokens, then the words that it writes.

#include "page.h"

CONSTANT(2, QUADS)  // room for a key

// Mirrors edgeattn.gpu.ageing.
STRUCT(Args) {
    int head_dim, value_dim;
    int source, target;  // group 0's head, among those of its buffer
};

// `floats` is the aged page's key scales, key weights and value scales. `factors` turn each key, and then each
// value, into steps from -8 to 8.
#define BUFFERS(reads, writes) reads(0, uint, pages) writes(1, uint, aged)
#define LOCALS(array)                                                                  \
    array(float, shares, PAGE) array(float4, offset, QUADS) array(float, floats, 3 * PAGE) \
    array(float, factors, 2 * PAGE)
DECLARE

#define SOURCE ((args.source + GROUP(0)) * HEAD_QUADS)
#define TARGET(at) aged[((args.target + GROUP(0)) * HEAD_QUADS + (at)) >> 1]
#define EACH(i, count, step) for (int i = (step) * THREAD; i < (count); i += (step) * THREADS)

INLINE float as_bfloat16(float x) {
    uint bits = magnitude(x) > 0x7f800000 ? as_uint(x) | 0x400000u : as_uint(x) + 0x8000u;
    return as_float(bits & 0xffff0000u);
}

INLINE uint two_floats(float first, float second) { return as_uint(first) >> 16 | as_uint(second); }

INLINE float4 key_quad(BOUND int slot, int d) {
    return widen(QUAD_AT(SOURCE + d * PAGE + slot)) * SCALE_AT(SOURCE + KEY_SCALES + slot) +
           FLOAT_AT(SOURCE + KEY_WEIGHTS + slot) * OFFSET_QUAD(SOURCE, d);
}

INLINE float4 remainder_quad(BOUND int slot, int d) {
    return key_quad(PASS slot, d) - floats[PAGE + slot] * offset[d];
}

// One channel of the four values from `slot` on.
INLINE float4 four_values(BOUND int slot, int channel) {
    if (channel >= args.value_dim) return splat4(0.0f);
    return widen(QUAD_AT(VALUES_OF(SOURCE, slot) + channel)) * FOUR_FLOATS_AT(SOURCE + VALUE_SCALES + slot);
}

// Of what is to be quantized: a token's value, or its key less the offset.
INLINE float4 quad_of(BOUND bool value, int slot, int d) {
    if (!value) return remainder_quad(PASS slot, d);
    float x[4];
    UNROLL for (int i = 0; i < 4; i++) x[i] = element(four_values(PASS slot & ~3, 4 * d + i), slot);
    return FLOATS_AT(x, 0);
}

INLINE float4 codes_of(float4 steps) { return clamp(floor(steps), -8.0f, 7.0f); }

INLINE uint nibbles_of(float4 x, float4 factor) {
    return pack_bytes(convert_int4(codes_of(times_or_zero(x, factor))) & 15);
}

// What a key is multiplied by on its way into the offset: 1 / its norm, or 0 if it is not usable.
INLINE float share_of(BOUND int slot) {
    float norm = 0.0f;
    for (int d = 0; d < DIM_QUADS; d++) norm = add_dot(norm, key_quad(PASS slot, d), key_quad(PASS slot, d));
    return is_usable(norm) && magnitude(FLOAT_AT(SOURCE + KEY_WEIGHTS + slot)) != 0 ? rsqrt(norm) : 0.0f;
}

INLINE float4 offset_quad(BOUND int d) {
    float4 x = splat4(0.0f);
    for (int slot = 0; slot < PAGE; slot++) x += times_or_zero(key_quad(PASS slot, d), splat4(shares[slot]));
    return make_float4(as_bfloat16(x.x), as_bfloat16(x.y), as_bfloat16(x.z), as_bfloat16(x.w));
}

INLINE float key_weight(BOUND int slot) {
    float product = 0.0f, norm = 0.0f;
    for (int d = 0; d < DIM_QUADS; d++) {
        product = add_dot(product, key_quad(PASS slot, d), offset[d]);
        norm = add_dot(norm, offset[d], offset[d]);
    }
    float weight = norm > 0.0f ? product / norm : 0.0f;
    return is_finite(weight) ? as_bfloat16(weight) : 0.0f;
}

INLINE void find_scale(BOUND bool value, int slot) {
    int quads = value ? VALUE_QUADS : DIM_QUADS, bits = 0;
    for (int d = 0; d < quads; d++) bits = max(bits, peak_of(quad_of(PASS value, slot, d)));
    float peak = as_float(bits), factor = is_finite(peak) && peak > 1e-30f ? 8.0f / peak : 0.0f;
    float squares = 0.0f, overlap = 0.0f;
    for (int d = 0; d < quads; d++) {
        float4 steps = times_or_zero(quad_of(PASS value, slot, d), splat4(factor));
        squares = add_dot(squares, steps, steps);
        overlap = add_dot(overlap, steps, 2.0f * codes_of(steps) + 1.0f);
    }
    float scale = is_finite(peak) ? peak / 8.0f * (squares / fmax(overlap, 1.0f)) : peak;
    factors[(value ? PAGE : 0) + slot] = factor;
    floats[(value ? 2 * PAGE : 0) + slot] = as_bfloat16(scale);
}

KERNEL {
    EACH(slot, PAGE, 1) shares[slot] = share_of(PASS slot);
    SYNC();
    EACH(d, DIM_QUADS, 1) {
        float4 x = offset_quad(PASS d);
        offset[d] = x;
        TARGET(KEY_OFFSET + 4 * d) = two_floats(x.x, x.y);
        TARGET(KEY_OFFSET + 4 * d + 2) = two_floats(x.z, x.w);
    }
    SYNC();
    EACH(slot, PAGE, 1) {
        floats[PAGE + slot] = key_weight(PASS slot);
        find_scale(PASS false, slot);
        find_scale(PASS true, slot);
    }
    SYNC();
    EACH(at, VALUES, 2) {
        int slot = modulo(at, PAGE), d = over(at, PAGE);
        TARGET(at) = nibbles_of(remainder_quad(PASS slot, d), splat4(factors[slot])) |
                     nibbles_of(remainder_quad(PASS slot + 1, d), splat4(factors[slot + 1])) << 4;
    }
    EACH(at, PAGE * VALUE_QUADS, 2) {
        int slot = 4 * over(at, 4 * VALUE_QUADS), channel = modulo(at, 4 * VALUE_QUADS);
        float4 factor = FLOATS_AT(factors, PAGE + slot);
        TARGET(VALUES + at) = nibbles_of(four_values(PASS slot, channel), factor) |
                              nibbles_of(four_values(PASS slot, channel + 1), factor) << 4;
    }
    EACH(at, 3 * PAGE, 2) TARGET(KEY_SCALES + at) = two_floats(floats[at], floats[at + 1]);
}
