// matmul.cl on integer dot products of four bytes. Each span of x is quantized to int8, as on the CPU.
//
// A weight is scale * (code - zero). The dot products take the codes as they are, and the zero point is
// paid for once a span, with the sum of x. `measures` has each span's scale, and that sum.

#include "matmul_span.h"

#define STAGED SPAN

#if MIXED_DOT
#define dot_codes dot_mixed_bytes
#else
#define dot_codes dot_bytes
#endif
// Codes of 4 bits are signed bytes already. Those of 8 lose 128, and so does their zero point.
#define OFFSET (BITS == 8 && MIXED_DOT == 0 ? 128u : 0u)

// Returns the sum of its codes.
INLINE int stage_sixteen(BOUND HELD, int r, int first_four, int part, int sixteen, float inverse) {
    uint bytes[4];
    int sum = 0;
    UNROLL for (int i = 0; i < 4; i += 2) {
        float4 a = span_four(PASS held, r, first_four, 4 * sixteen + i) * inverse;
        float4 b = span_four(PASS held, r, first_four, 4 * sixteen + i + 1) * inverse;
        // The low halves of a word's bytes are its even weights, and the high halves its odd ones.
        bytes[i] = pack_bytes(convert_int4(rint(BITS == 8 ? a : make_float4(a.x, a.z, b.x, b.z))));
        bytes[i + 1] = pack_bytes(convert_int4(rint(BITS == 8 ? b : make_float4(a.y, a.w, b.y, b.w))));
        sum += dot_codes(bytes[i], 0x01010101u) + dot_codes(bytes[i + 1], 0x01010101u);
    }
    slab[(part * (SPAN / 16) + sixteen) * ROWS + r] = BITS_AT(bytes, 0);
    return sum;
}

INLINE float stage(BOUND int r, int first_four, int part) {
    float4 held[SPAN_FOURS];
    float2 found = measure_span(PASS held, r, first_four);
    float inverse = 127.0f / found.y, scale = found.y * (1.0f / 127);
    int sum = 0;
    OVER_SPAN(i, SPAN / 16, sum += stage_sixteen(PASS held, r, first_four, part, i, inverse))
    measures[part * ROWS + r] = make_float2(scale, scale * convert_float(sum));
    return found.x;
}

// The codes of the first or the second 16 inputs of a step, a byte each.
INLINE uint4 codes_of(uint4 chunk, int sixteen) {
#if BITS == 8
    return chunk ^ (OFFSET * 0x01010101u);
#else
    uint a = word_of(chunk, 2 * sixteen), b = word_of(chunk, 2 * sixteen + 1);
    return make_uint4(a, a >> 4, b, b >> 4) & 0x0f0f0f0fu;
#endif
}

INLINE void multiply(BOUND INOUT(float, sums, SUMS), PLACES, int step, int in_slab) {
    uint4 codes[2 * WIDE];
    UNROLL for (int w = 0; w < WIDE; w++) {
        uint4 chunk = load_chunk(PASS chunks_at[w], step, 0);
        codes[2 * w] = codes_of(chunk, 0);
        codes[2 * w + 1] = codes_of(BITS == 8 ? load_chunk(PASS chunks_at[w], step, 16) : chunk, 1);
    }
    UNROLL for (int span = 0; span < STEP / SPAN; span++) {
        float scale[WIDE], zero[WIDE];
        UNROLL for (int w = 0; w < WIDE; w++) {
            uint word = load_scale(PASS scales_at[w], step, span * SPAN);
            scale[w] = as_float(word);
            zero[w] = scale[w] * (convert_float(word & CODE_MASK) - convert_float(OFFSET));
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            int dots[WIDE];
            UNROLL for (int w = 0; w < WIDE; w++) dots[w] = 0;
            UNROLL for (int i = 0; i < SPAN / 16; i++) {
                uint4 some = slab[(2 * in_slab + span + i) * ROWS + r];
                UNROLL for (int j = 0; j < 4; j++)
                    UNROLL for (int w = 0; w < WIDE; w++)
                        dots[w] += dot_codes(word_of(some, j), word_of(codes[2 * w + span + i], j));
            }
            float2 measure = measures[(in_slab * (STEP / SPAN) + span) * ROWS + r];
            UNROLL for (int w = 0; w < WIDE; w++) {
                sums[r * WIDE + w] += convert_float(dots[w]) * (scale[w] * measure.x);
                sums[r * WIDE + w] -= zero[w] * measure.y;
            }
        }
    }
}
