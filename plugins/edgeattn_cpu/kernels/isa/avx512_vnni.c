// AVX-512 with VNNI. vpdpbusd multiplies unsigned bytes by signed ones: weights by values as they are, and
// keys, stored with 128 added, by queries. A tile is 6 rows by 64 columns, in 24 registers.
#include <immintrin.h>

#ifdef __AVX512F__ // not when emulated
#define VECTOR_REGISTER "v"
#endif
#define LANES 16
#define TILE_PANELS 4
#define DEPTH 4
#define OPERAND_BITS 8
#define KEY_BIAS 128
#define VALUE_BIAS 0
#define WIDENS_CODES 1
#define UNIT 4
#define SIGNED_WIDTHS 0
#define PAIRED_ROWS 0
#define SHARED_VECTORS 4
#define INT8_ROWS 3
#define ROOM_FOR_TOTALS 1
#define FOLDS_BIAS 1
#include "../vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats max_floats(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE bits max_bits(bits a, bits b) { return (bits)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE ints load_octets(const uint8_t *from) {
    return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}
INLINE floats load_bfloats(const void *from) {
    return (floats)((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_halves(void *to, floats x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x[0]));
}

// Left alone, GCC loads the same bytes again for other rows, and keeps some on the stack.
INLINE __m512i load_once(const void *from) {
    __m512i x = _mm512_loadu_si512(from);
#ifdef VECTOR_REGISTER
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    const operand *a = p.a;
    for (int64_t k = 0; k < p.depth; k += DEPTH) {
        keep_pace(p, panels, k, 1);
        __m512i b[TILE_PANELS];
        UNROLLED_FOR (int j = 0; j < panels; j++) b[j] = load_once(p.b + j * p.b_stride + k * PANEL);
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            int32_t four;
            memcpy(&four, a + i * p.a_stride + k, sizeof four);
            const __m512i row = _mm512_set1_epi32(four);
            UNROLLED_FOR (int j = 0; j < panels; j++) {
                const __m512i sum = (__m512i)sums[i][j];
                sums[i][j] = (ints)(p.weights ? _mm512_dpbusd_epi32(sum, row, b[j])
                                              : _mm512_dpbusd_epi32(sum, b[j], row));
            }
        }
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

#ifndef ACCUMULATE // tests emulate it
#define ACCUMULATE(instruction, sum, a, b)                                                                   \
    __asm__ volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

// One load serves the low codes and then the high ones. A tile of over three rows has too few registers for
// that, and takes one of the two in each turn. With intrinsics, GCC would copy the sums between registers.
INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    const int halves = rows <= 3 ? 2 : 1;
    for (int64_t k = 0; k < p.depth; k += halves * DEPTH) {
        keep_pace(p, (panels * halves + 1) / 2, panels > 1 && halves == 1 ? k : k >> 1, 1);
        bits both[TILE_PANELS];
        UNROLLED_FOR (int j = 0; j < panels; j++)
            both[j] = (bits)load_once(p.b + j * p.b_stride + (k >> 3) * DEPTH * PANEL);
        UNROLLED_FOR (int half = 0; half < halves; half++) {
            const uint32_t shift = (uint32_t)(halves == 2 ? 4 * half : k & DEPTH);
            bits codes[TILE_PANELS];
            UNROLLED_FOR (int j = 0; j < panels; j++) codes[j] = both[j] >> shift & 0x0f0f0f0f;
            UNROLLED_FOR (int i = 0; i < rows; i++) {
                const ints row = splat_word((const operand *)p.a + i * p.a_stride + k + half * DEPTH);
                UNROLLED_FOR (int j = 0; j < panels; j++)
                    if (p.weights)
                        ACCUMULATE(vpdpbusd, sums[i][j], row, codes[j]);
                    else
                        ACCUMULATE(vpdpbusd, sums[i][j], codes[j], row);
            }
        }
    }
}

INLINE void add_float_products(floats *sum, int row, floats weights, ints x, int word) {
    ACCUMULATE(vfmadd231ps, *sum, weights, x);
    (void)row, (void)word;
}

INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    (void)width, sums->of[row][0] = start;
}

INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    ACCUMULATE(vpdpbusd, sums->of[row][0], codes, x);
    (void)width, (void)word;
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    return (void)width, (void)start, sums->of[row][0];
}

#include "table.h"
DEFINE_ISA(cpu_avx512_vnni, "avx512_vnni");
