// Any processor, and the twin to read first: each primitive here says in plain C what the others do.
#define LANES 4
#define TILE_PANELS 1
#define DEPTH 1
#define OPERAND_BITS 16
#define KEY_BIAS 0
#define VALUE_BIAS 0
#define UNIT 4
#define SIGNED_WIDTHS 0
#define PAIRED_ROWS 0
#define SHARED_VECTORS 2
#define INT8_ROWS 2
#define ROOM_FOR_TOTALS 0
#define FOLDS_BIAS 0
#include "../vector.h"

INLINE bits choose(ints condition, bits yes, bits no) {
    return ((bits)condition & yes) | (~(bits)condition & no);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats max_floats(floats a, floats b) { return (floats)choose(a > b, (bits)a, (bits)b); }
INLINE bits max_bits(bits a, bits b) { return choose(a > b, a, b); }
INLINE ints load_octets(const uint8_t *from) { return (ints){from[0], from[1], from[2], from[3]}; }

// A half's bits, moved to a float's places, are its value times 2^-112, subnormals included.
INLINE floats load_halves(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    const bits half = {halves[0], halves[1], halves[2], halves[3]}, magnitude = half & 0x7fff;
    const bits finite = (bits)((floats)(magnitude << 13) * 0x1p112f);
    return (floats)(choose((ints)magnitude >= 0x7c00, finite | 0x7f800000, finite) | (half & 0x8000) << 16);
}

INLINE void store_halves(void *to, floats x) {
    const bits magnitude = (bits)x & 0x7fffffff;
    // Both round to nearest even: a normal on its bits, a subnormal by an addition that drops the rest.
    const bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const bits subnormal = (bits)((floats)magnitude + 0.5f) - (bits)splat(0.5f);
    bits half = choose((floats)magnitude < 0x1p-14f, subnormal, normal);
    half = choose((floats)magnitude < 65520.0f, half, choose(x == x, (bits){0} + 0x7c00, (bits){0} + 0x7e00));
    half |= (bits)x >> 16 & 0x8000;
    for (int i = 0; i < LANES; i++) memcpy((char *)to + 2 * i, &(uint16_t){(uint16_t)half[i]}, 2);
}

INLINE floats load_bfloats(const void *from) {
    uint16_t upper[LANES];
    memcpy(upper, from, sizeof upper);
    return (floats)((bits){upper[0], upper[1], upper[2], upper[3]} << 16);
}

INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]) {
    for (int i = 0; i < PANEL; i++) to[i] = (operand)x[i / LANES][i % LANES];
}

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    const operand *a = p.a;
    const int8_t *b = (const int8_t *)p.b;
    for (int i = 0; i < rows; i++) {
        int32_t row[PANEL];
        memcpy(row, sums[i], sizeof row);
        for (int64_t k = 0; k < p.depth; k++)
            _Pragma("GCC unroll 1") for (int j = 0; j < PANEL; j++) row[j] +=
                a[i * p.a_stride + k] * b[k * PANEL + j];
        memcpy(sums[i], row, sizeof row);
    }
}

INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    const operand *a = p.a;
    const uint8_t *b = (const uint8_t *)p.b;
    for (int i = 0; i < rows; i++) {
        int32_t row[PANEL];
        memcpy(row, sums[i], sizeof row);
        for (int64_t k = 0; k < p.depth; k += 2) {
            const operand first = a[i * p.a_stride + k], second = a[i * p.a_stride + k + 1];
            const uint8_t *pairs = b + k / 2 * PANEL;
            ROLLED_FOR (int j = 0; j < PANEL; j++)
                row[j] += first * (pairs[j] & 15) + second * (pairs[j] >> 4);
        }
        memcpy(sums[i], row, sizeof row);
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

INLINE void add_float_products(floats *sum, int row, floats weights, ints x, int word) {
    (void)row, (void)word, *sum = multiply_add(weights, (floats)x, *sum);
}

INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    (void)width, sums->of[row][0] = start;
}

// Each product fits 16 bits.
INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    typedef int16_t halves __attribute__((vector_size(4 * LANES)));
    const halves w = (halves)codes, even_x = (halves)((bits)x << 8) >> 8;
    const ints even = (ints)((w & 255) * even_x), odd = (ints)((w >> 8 & 255) * ((halves)x >> 8));
    sums->of[row][0] +=
        ((ints)((bits)even << 16) >> 16) + (even >> 16) + ((ints)((bits)odd << 16) >> 16) + (odd >> 16);
    (void)width, (void)word;
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    return (void)width, (void)start, sums->of[row][0];
}

#include "table.h"
DEFINE_ISA(cpu_portable, "portable");
