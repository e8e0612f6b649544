// Rows of x, normed and rounded to int8 block by block, and scales to float16. Both in AVX2, on any x86.
#include <math.h>

INLINE __m256i larger(__m256i a, __m256i b) { return _mm256_max_epu32(a, b); }

// Magnitudes are compared as integers, under which NaN is the largest and so reaches the scale.
INLINE float largest_magnitude(const __m256 x[4]) {
    __m256i most = _mm256_setzero_si256();
    UNROLLED_FOR (int i = 0; i < 4; i++) most = larger(most, (__m256i)x[i] & _mm256_set1_epi32(INT32_MAX));
    most = larger(most, _mm256_permute2x128_si256(most, most, 1));
    most = larger(most, _mm256_shuffle_epi32(most, 0x4e));
    return ((__m256)larger(most, _mm256_shuffle_epi32(most, 0xb1)))[0];
}

INLINE int32_t sum_of(const __m256i x[4]) {
    const __m256i all = _mm256_add_epi32(_mm256_add_epi32(x[0], x[1]), _mm256_add_epi32(x[2], x[3]));
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}

INLINE void round_block(int64_t bits, const __m256 x[4], float factor, rounded_row to, int64_t block) {
    const float largest = largest_magnitude(x), steps = largest > 1e-35f ? 127 / largest : 0;
    __m256i whole[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) whole[i] = _mm256_cvtps_epi32(x[i] * steps);
    to.scales[block] = largest * (factor / 127);
    to.offsets[block] = (int32_t)((uint32_t)sum_of(whole) * (bits == 4 ? -8 : flipped_bit() - 128));

    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    __m256i bytes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if (bits == 8) {
        _mm256_storeu_si256((void *)(to.operands[0] + 8 * block), bytes);
        return;
    }
    const __m128i even_then_odd = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    bytes = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(even_then_odd)),
                                     0xd8);
    _mm256_storeu2_m128i((void *)(to.operands[1] + 4 * block), (void *)(to.operands[0] + 4 * block), bytes);
}

static float inverse_rms(const float *x, int64_t count, float epsilon) {
    floats sums[2] = {0};
    for (int64_t i = 0; i < count; i += 2 * LANES)
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const floats some = (floats)load(x + i + half * LANES);
            sums[half] += some * some;
        }
    float sum = 0;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) sum += (sums[0] + sums[1])[lane];
    return 1 / sqrtf(sum / (float)count + epsilon);
}

static void round_rows(const linear *call, span rows) {
    const linear l = *call; // which no store below can change
    for (int64_t row = rows.first; row < rows.end; row++) {
        const float *x = l.x + row * l.blocks * BLOCK;
        const float factor = l.norm ? inverse_rms(x, l.blocks * BLOCK, l.epsilon) : 1;
        const rounded_row to = rounded_at(&l, row);
        for (int64_t block = 0; block < padded_blocks(&l); block++) {
            __m256 values[4] = {0};
            if (block < l.blocks)
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    values[i] = _mm256_loadu_ps(x + block * BLOCK + 8 * i);
                    if (l.norm) values[i] *= _mm256_loadu_ps(l.norm + block * BLOCK + 8 * i);
                }
            round_block(l.bits, values, factor, to, block);
        }
    }
}

static bool halve(const float *from, int64_t count, uint16_t *to) {
    __m256i changed = _mm256_setzero_si256();
    for (int64_t at = 0; at < count; at += 8) {
        const __m256i lanes = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)least(count - at, 8)),
                                                 _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        const __m256 x = _mm256_maskload_ps(from + at, lanes);
        const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
        changed |= (__m256i)(_mm256_cvtph_ps(halves) - x != 0); // an infinity gives NaN
        _mm_storeu_si128((void *)(to + at), halves);
    }
    return _mm256_testz_si256(changed, changed);
}
