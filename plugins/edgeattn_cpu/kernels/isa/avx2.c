// AVX2 with FMA and F16C. vpmaddubsw multiplies unsigned bytes by signed ones: weights by values as they
// are, and keys, stored with 128 added, by queries. It sums pairs in 16 bits, so operands are quantized by
// the reach of their pairs. A tile is 6 rows by 16 columns, in 12 registers.
#include <immintrin.h>

#define VECTOR_REGISTER "x"
#define LANES 8
#define TILE_PANELS 1
#define DEPTH 4
#define OPERAND_BITS 8
#define KEY_BIAS 128
#define VALUE_BIAS 0
#define PAIRS_SATURATE 1
#define UNIT 4
#define SIGNED_WIDTHS 0
#define PAIRED_ROWS 0
#define SHARED_VECTORS 2
#define INT8_ROWS 6
#define ROOM_FOR_TOTALS 0
#define FOLDS_BIAS 1
#include "../vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats max_floats(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE bits max_bits(bits a, bits b) { return (bits)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE ints load_octets(const uint8_t *from) {
    return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}
INLINE floats load_bfloats(const void *from) {
    return (floats)((bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}
INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]) {
    const __m256i halves = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    const __m256i low_bytes = _mm256_shuffle_epi8(halves, _mm256_set1_epi64x(0x0e0c0a0806040200));
    const __m256i in_order =
        _mm256_permutevar8x32_epi32(low_bytes, _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
    _mm_storeu_si128((void *)to, _mm256_castsi256_si128(in_order));
}

static const bits ones = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001};

// VNNI's vpdpbusd in three steps. As intrinsics, compilers reorder them, run out of registers and spill.
// A full tile has no register left for the ones.
INLINE ints dot_bytes(int rows, ints sum, __m256i unsigned_bytes, __m256i signed_bytes) {
    ints partial;
#define DOT_BYTES(ones_in)                                                                                   \
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"                                  \
            : "+x"(sum), "=&x"(partial)                                                                      \
            : "x"(unsigned_bytes), "x"(signed_bytes), ones_in(ones))
    if (rows < TILE_ROWS)
        DOT_BYTES("x");
    else
        DOT_BYTES("m");
    return sum;
}

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    const operand *a = p.a;
    for (int64_t first = 0; first < p.depth; first += 2 * DEPTH) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const int64_t k = first + half * DEPTH;
            keep_pace(p, panels, k, 1);
            const __m256i *from = (const void *)(p.b + k * PANEL);
            const __m256i b[PANEL_VECTORS] = {_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1)};
            UNROLLED_FOR (int i = 0; i < rows; i++) {
                int32_t four;
                memcpy(&four, a + i * p.a_stride + k, sizeof four);
                const __m256i row = _mm256_set1_epi32(four);
                UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++)
                    sums[i][j] = dot_bytes(rows, sums[i][j], p.weights ? row : b[j], p.weights ? b[j] : row);
            }
        }
    }
}

// The low or the high codes of 32 bytes. A full tile has no register left for the mask.
INLINE __m256i load_codes(const char *from, bool high) {
    enum { LOW = 0x0f0f0f0f };
    static const bits mask = {LOW, LOW, LOW, LOW, LOW, LOW, LOW, LOW};
    __m256i codes = _mm256_loadu_si256((const void *)from);
    if (high) codes = _mm256_srli_epi16(codes, 4);
    __asm__("vpand %1, %0, %0" : "+x"(codes) : "m"(mask));
    return codes;
}

// Products with codes are small, so 64 are summed in the halves of a lane, which saves a step of three. Those
// of a query reach 16 * 15 * 128 either way. Those of weights reach 16 * 15 * 256, so they start at -2^15.
INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    const operand *a = p.a;
    for (int64_t first = 0; first < p.depth; first += 64) {
        __m256i halves[TILE_ROWS][PANEL_VECTORS];
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++)
                halves[i][j] = _mm256_set1_epi16(p.weights ? INT16_MIN : 0);
        int64_t k = first;
        do {
            keep_pace(p, panels, k >> 1, 1);
            UNROLLED_FOR (int high = 0; high < 2; high++) {
                const char *from = p.b + k * (PANEL / 2);
                if (rows == TILE_ROWS) __asm__("" : "+r"(from) : "r"(high)); // no register keeps the bytes
                const __m256i b[PANEL_VECTORS] = {load_codes(from, high), load_codes(from + 32, high)};
                UNROLLED_FOR (int i = 0; i < rows; i++) {
                    const __m256i row = (__m256i)splat_word(a + i * p.a_stride + k + high * DEPTH);
                    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {
                        __m256i products;
                        __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                                         : "+x"(halves[i][j]), "=&x"(products)
                                         : "x"(p.weights ? row : b[j]), "x"(p.weights ? b[j] : row));
                    }
                }
            }
        } while ((k += 2 * DEPTH) < min64(first + 64, p.depth));
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++)
                sums[i][j] +=
                    (ints)_mm256_madd_epi16(halves[i][j], (__m256i)ones) + (p.weights ? 1 << 16 : 0);
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

INLINE void add_float_products(floats *sum, int row, floats weights, ints x, int word) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(weights), "x"(x));
    (void)row, (void)word;
}

// A whole group of 4-bit codes is summed in the 16-bit halves of a lane: each gets 16 products of 15 * 127.
INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    sums->of[row][0] = width == 4 ? (ints){0} : start;
}

INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    ints *sum = &sums->of[row][0], products;
    if (width == 8) {
        __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                         : "+x"(*sum), "=&x"(products)
                         : "x"(codes), "x"(x), "m"(ones));
    } else if (word) {
        __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                         : "+x"(*sum), "=&x"(products)
                         : "x"(codes), "x"(x));
    } else { // the compiler drops the addition where it knows that the sum is still zero
        __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(products) : "x"(codes), "x"(x));
        *sum = (ints)_mm256_add_epi16((__m256i)*sum, (__m256i)products);
    }
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    ints sum = sums->of[row][0];
    if (width == 8) return sum;
    __asm__("vpmaddwd %1, %0, %0" : "+x"(sum) : "m"(ones));
    return sum + start;
}

#include "table.h"
DEFINE_ISA(cpu_avx2, "avx2");
