// AVX2 with FMA. vpmaddubsw multiplies unsigned bytes by signed ones, and sums pairs in 16 bits. A whole
// block of 4-bit codes fits there. A pair of 8-bit ones fits only as magnitudes, so their signs go to the
// operands.
#define LANES 8
#define TILE_ROWS 4
#include "lanes.h"

INLINE __m256i first_lanes(int64_t count) { return (__m256i)(lane_numbers() < (int32_t)count); }

INLINE ints load_some(const void *from, int64_t count) {
    return count == LANES ? load(from) : (ints)_mm256_maskload_epi32(from, first_lanes(count));
}

INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_some(float *to, floats x, int64_t count) {
    if (count == LANES)
        _mm256_storeu_ps(to, x);
    else
        _mm256_maskstore_ps(to, first_lanes(count), x);
}

INLINE floats permute(floats x, ints lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }

INLINE floats add_pairs(floats a, floats b) {
    return (floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xd8);
}

// Two rounds turn the squares of 4 by 4, and the last moves them.
INLINE void transpose(ints x[LANES]) {
    __m256i y[LANES];
    UNROLLED_FOR (int round = 0; round < 2; round++) {
        UNROLLED_FOR (int i = 0; i < LANES; i++) {
            const __m256i a = (__m256i)x[(i & 4) + i % 4 / 2], b = (__m256i)x[(i & 4) + i % 4 / 2 + 2];
            y[i] = i % 2 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
        }
        UNROLLED_FOR (int i = 0; i < LANES; i++) x[i] = (ints)y[i];
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        x[i] = (ints)_mm256_permute2x128_si256(y[i], y[i + 4], 0x20);
        x[i + 4] = (ints)_mm256_permute2x128_si256(y[i], y[i + 4], 0x31);
    }
}

INLINE ints widened(__m256i pairs) { return (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// The offset goes into a lane's low half, which then ends within 16 * (8 + 8) * 127.
INLINE ints start_sum(int bits, int32_t offset) {
    return bits == 4 ? (offset - (ints){0}) & 0xffff : (ints){0};
}
INLINE ints end_sum(int bits, ints sum) { return bits == 4 ? widened((__m256i)sum) : sum; }
INLINE int flipped_bit(void) { return 128; }

INLINE ints add_word(int bits, ints sum, ints codes, ints operands) {
    const __m256i a = (__m256i)codes, b = (__m256i)operands;
    sum = bits == 4 ? (ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(a, b))
                    : sum + widened(_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)));
    __asm__("" : "+x"(sum)); // or compilers reorder the additions, run out of registers and spill
    return sum;
}

#include "kernels.h"
const linear_isa linear_avx2 = {"avx2", round_rows, multiply, halve};
