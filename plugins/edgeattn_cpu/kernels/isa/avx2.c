// AVX2 with FMA and F16C. It has no byte dot product that cannot saturate, so bytes are widened as they
// are loaded and meet 16-bit operands in vpmaddwd. A tile is 6 rows by 16 columns, in 12 registers.
#include <immintrin.h>

#define LANES 8
#define TILE_PANELS 1
#define DEPTH 2
#define OPERAND_BITS 16
#define KEY_BIAS 0
#define VALUE_BIAS 0
#include "../vector.h"

INLINE floats max_floats(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE bits max_bits(bits a, bits b) { return (bits)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]) {
    const __m256i by_half = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    _mm256_storeu_si256((void *)to, _mm256_permute4x64_epi64(by_half, _MM_SHUFFLE(3, 1, 2, 0)));
}

// As intrinsics, compilers gather the multiplications first, run out of registers and spill.
INLINE ints multiply_add(ints sum, __m256i a, __m256i b) {
    __m256i pairs;
    __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
    return sum;
}

INLINE void multiply_int8(int rows, int panels, product p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    const operand *a = p.a;
    for (const char *b = p.b; b < p.b + p.depth * PANEL; b += 64, a += 4) {
        prefetch(b, p.ahead);
        UNROLLED_FOR (int k = 0; k < 4; k += DEPTH) {
            const __m256i left = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(b + k * PANEL)));
            const __m256i right = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(b + k * PANEL + 16)));
            UNROLLED_FOR (int i = 0; i < rows; i++) {
                int32_t two;
                memcpy(&two, a + i * p.a_stride + k, sizeof two);
                const __m256i pair = _mm256_set1_epi32(two);
                sums[i][0] = multiply_add(sums[i][0], pair, left);
                sums[i][1] = multiply_add(sums[i][1], pair, right);
            }
        }
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

#include "../flash.h"
DEFINE_ISA(cpu_avx2, "avx2");
