// AVX-512 with VNNI: vpdpbusd multiplies unsigned codes by signed operands. A tile of 6 rows by 32 columns
// has 12 registers of whole sums, and 12 of floats.
#define LANES 16
#define TILE_ROWS 6
#include "lanes.h"

INLINE __mmask16 first_lanes(int64_t count) { return (__mmask16)((1u << count) - 1); }

INLINE ints load_some(const void *from, int64_t count) {
    return (ints)_mm512_maskz_loadu_epi32(first_lanes(count), from);
}

INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_some(float *to, floats x, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
INLINE floats permute(floats x, ints lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }

INLINE floats add_pairs(floats a, floats b) {
    const ints even = lane_numbers() * 2;
    return _mm512_permutex2var_ps(a, (__m512i)even, b) + _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

// Each round trades one bit of the row's number for one of the lane's.
INLINE void transpose(ints x[LANES]) {
    UNROLLED_FOR (int round = 0; round < 4; round++) {
        const ints lane = lane_numbers(), low = (lane >> 1) + (lane & 1) * LANES;
        ints y[LANES];
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            y[i] = (ints)_mm512_permutex2var_epi32((__m512i)x[i / 2], (__m512i)(low + i % 2 * (LANES / 2)),
                                                   (__m512i)x[i / 2 + LANES / 2]);
        UNROLLED_FOR (int i = 0; i < LANES; i++) x[i] = y[i];
    }
}

INLINE ints start_sum(int bits, int32_t offset) { return (void)bits, offset - (ints){0}; }
INLINE ints end_sum(int bits, ints sum) { return (void)bits, sum; }
INLINE int flipped_bit(void) { return 0; }

// Around the intrinsic, GCC copies each sum to another register and back.
INLINE ints add_word(int bits, ints sum, ints codes, ints operands) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(operands));
    return (void)bits, sum;
}

#include "kernels.h"
const linear_isa linear_avx512_vnni = {"avx512_vnni", round_rows, multiply, halve};
