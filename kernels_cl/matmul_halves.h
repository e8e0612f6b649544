// matmul.cl in float16, for quantized weights on a device with no integer dot products.
//
// Each span of x is divided by its largest magnitude, which `measures` keeps, and each span's products go
// into a float32 sum. So no float16 passes 32 * 255, however large or small x is.

#include "matmul_span.h"
#include "matrix_halves.h"

#define STAGED SPAN

INLINE void stage_eight(BOUND HELD, int r, int first_four, int part, int eight, float inverse) {
    float4 a = span_four(PASS held, r, first_four, 2 * eight) * inverse;
    float4 b = span_four(PASS held, r, first_four, 2 * eight + 1) * inverse;
    UNROLL for (int i = 0; i < 2; i++) slab[(part * SPAN_FOURS + 2 * eight + i) * ROWS + r] = paired(a, b, i);
}

INLINE float stage(BOUND int r, int first_four, int part) {
    float4 held[SPAN_FOURS];
    float2 found = measure_span(PASS held, r, first_four);
    OVER_SPAN(i, SPAN / 8, stage_eight(PASS held, r, first_four, part, i, 1.0f / found.y))
    measures[part * ROWS + r] = found.y;
    return found.x;
}

#define RUN (CHUNK < SPAN ? CHUNK : SPAN)  // inputs that share both a chunk and a scale

// Takes eight codes off the front of each chunk.
INLINE void multiply_eight(BOUND INOUT(half2, dots, SUMS), INOUT(uint4, chunk, WIDE), INOUT(uint, scale, WIDE),
                           int first_four) {
    UNROLL for (int four = 0; four < 2; four++) {
        half2 low[WIDE], high[WIDE];
        UNROLL for (int w = 0; w < WIDE; w++) {
            low[w] = code_pair(chunk[w], 2 * four, zero_pair(scale[w]));
            high[w] = code_pair(chunk[w], 2 * four + 1, zero_pair(scale[w]));
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            half4 some = slab[(first_four + four) * ROWS + r];
            UNROLL for (int w = 0; w < WIDE; w++)
                dots[r * WIDE + w] = dots[r * WIDE + w] + some.xy * low[w] + some.zw * high[w];
        }
    }
    UNROLL for (int w = 0; w < WIDE; w++) chunk[w] = BITS == 4 ? chunk[w].yzww : chunk[w].zwzw;
}

INLINE void multiply(BOUND INOUT(float, sums, SUMS), PLACES, int step, int in_slab) {
    uint4 chunk[WIDE];
    UNROLL for (int first = 0; first < STEP; first += SPAN) {
        uint scale[WIDE];
        half2 dots[SUMS];
        UNROLL for (int w = 0; w < WIDE; w++) scale[w] = load_scale(PASS scales_at[w], step, first);
        UNROLL for (int i = 0; i < SUMS; i++) dots[i] = splat_half2(0.0f);
        UNROLL for (int k = first; k < first + SPAN; k += RUN) {
            if (k % CHUNK == 0) UNROLL for (int w = 0; w < WIDE; w++) chunk[w] = load_chunk(PASS chunks_at[w], step, k);
            OVER_SPAN(i, RUN / 8, multiply_eight(PASS dots, chunk, scale, in_slab * 8 + k / 4 + 2 * i))
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            float magnitude = measures[(in_slab * (STEP / SPAN) + first / SPAN) * ROWS + r];
            UNROLL for (int w = 0; w < WIDE; w++) {
                half2 both = dots[r * WIDE + w];
                sums[r * WIDE + w] += convert_float(both.x + both.y) * as_float(scale[w]) * magnitude;
            }
        }
    }
}
