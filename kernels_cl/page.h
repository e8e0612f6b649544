// A page of the cache, and the little arithmetic that all of its kernels use. `args` has the heads' sizes.

#include "vectors.h"

CONSTANT(0, THREADS)
CONSTANT(1, PAGE)  // tokens

// For numbers that are not negative. By a power of two, each is one instruction, where / and % take five.
INLINE int over(uint x, uint divisor) { return convert_int(x / divisor); }
INLINE int modulo(uint x, uint divisor) { return convert_int(x % divisor); }

// Four elements of the cache.
#if KV_BITS <= 8
#define Quad uint
#define widen(x) unpack_bytes(x)
#define narrow(x) pack_bytes(convert_int4(rint(clamp(x, -127.0f, 127.0f))))
#elif KV_BITS == 16
#define Quad uint2
#define widen(x) unpack_halves(x)
#define narrow(x) pack_halves(x)
#else
#define Quad uint4
#define widen(x) as_float4(x)
#define narrow(x) as_uint4(x)
#endif

// All bits of the elements that are -1 in `chosen`.
INLINE Quad bits_of(int4 chosen) {
#if KV_BITS <= 8
    return pack_bytes(chosen);
#elif KV_BITS == 16
    uint4 low = convert_uint4(chosen & 0xffff);
    return make_uint2(low.x | low.y << 16, low.z | low.w << 16);
#else
    return convert_uint4(chosen);
#endif
}

// One kv head of one page, in Quads. Neighbouring threads take neighbouring tokens of the keys and
// neighbouring channels of the values, so both loads coalesce. edgeattn/gpu/pages.py has the same layout.
//
//     keys    [DIM_QUADS][PAGE]              four channels of one token
//     values  [PAGE / 4][4 * VALUE_QUADS]    four tokens of one channel
//     int8 only, as float bits: key scales [PAGE], key weights [PAGE], value scales [PAGE], key offset
#define DIM_QUADS ((args.head_dim + 3) >> 2)
#define VALUE_QUADS ((args.value_dim + 3) >> 2)
#define VALUES (DIM_QUADS * PAGE)
#define KEY_SCALES (VALUES + PAGE * VALUE_QUADS)
#define KEY_WEIGHTS (KEY_SCALES + PAGE)
#define VALUE_SCALES (KEY_WEIGHTS + PAGE)
#define KEY_OFFSET (VALUE_SCALES + PAGE)
#define HEAD_QUADS (KV_BITS <= 8 ? KEY_OFFSET + 4 * DIM_QUADS : KEY_SCALES)
#define VALUES_OF(start, slot) ((start) + VALUES + ((slot) & ~3) * VALUE_QUADS)

// These read a buffer of Quads named `pages`.
//
// An aged page is an int8 one at half the size, so `at` counts the same. Its floats are bfloat16, and two Quads
// share a word, the first in the low bits of each byte. A code lies there less 8, in two's complement. In a
// byte's high bits, with 8 added, it is 8 * (2 * code - 15), so the int8 kernels need only smaller scales.
#if KV_BITS == 4
#define SCALE_UNIT 0.125f
INLINE uint high_codes(uint word) { return (word & 0xf0f0f0f0u) | 0x08080808u; }
INLINE float4 unpack_bfloats(uint2 x) {
    return as_float4(make_uint4(x.x << 16, x.x & 0xffff0000u, x.y << 16, x.y & 0xffff0000u));
}
#define QUAD_AT(at) high_codes(pages[(at) >> 1] << (4 - 4 * ((at) & 1)))
#define FLOAT_AT(at) as_float(pages[(at) >> 1] >> (16 * ((at) & 1)) << 16)
#define FOUR_FLOATS_AT(at) unpack_bfloats(make_uint2(pages[(at) >> 1], pages[((at) >> 1) + 1]))
#else
#define SCALE_UNIT 1.0f
#define QUAD_AT(at) pages[at]
#define FLOAT_AT(at) as_float(pages[at])
#define FOUR_FLOATS_AT(at) as_float4(BITS_AT(pages, at))
#endif
#define SCALE_AT(at) (FLOAT_AT(at) * SCALE_UNIT)
#define OFFSET_QUAD(start, d) FOUR_FLOATS_AT((start) + KEY_OFFSET + 4 * (d))

// As integers, magnitudes order as floats do, and a NaN wins.
INLINE int magnitude(float x) { return as_int(x) & 0x7fffffff; }
INLINE int peak_of(float4 x) {
    return max(max(magnitude(x.x), magnitude(x.y)), max(magnitude(x.z), magnitude(x.w)));
}
INLINE bool is_finite(float x) { return magnitude(x) < 0x7f800000; }

// Whether a key of this squared norm may give an offset: nothing made from it overflows.
INLINE bool is_usable(float norm) { return is_finite(norm) && norm > 1e-30f && norm < 1e30f; }

// By the two low bits of `i`.
INLINE float element(float4 x, int i) {
    float2 pair = (i & 2) != 0 ? x.zw : x.xy;
    return (i & 1) != 0 ? pair.y : pair.x;
}

// x where the factor is not 0. Multiplying alone would let a NaN in an unused slot through.
INLINE float4 times_or_zero(float4 x, float4 factor) {
    return make_float4(factor.x == 0.0f ? 0.0f : x.x * factor.x, factor.y == 0.0f ? 0.0f : x.y * factor.y,
                       factor.z == 0.0f ? 0.0f : x.z * factor.z, factor.w == 0.0f ? 0.0f : x.w * factor.w);
}
