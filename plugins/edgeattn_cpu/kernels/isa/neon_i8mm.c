// NEON with the int8 matrix instructions, as on a Cortex-X2 or A710. Each multiplies 2 rows by 2 columns,
// 8 deep, so until `settle`, with c = 4 * j + 2 * half, sums[2 * pair + half][j] holds
//
//   (row 0, column c), (row 0, column c + 1), (row 1, column c), (row 1, column c + 1)
#define DEPTH 8
#define OPERAND_BITS 8
#define VALUE_BIAS 0
#define WIDENS_CODES 1
#define UNIT 8
#define SIGNED_WIDTHS (4 | 8)
#define INT8_ROWS 6
#define ROOM_FOR_TOTALS 1
#include "neon.h"

// sums += a * columns 2 * c and 2 * c + 1.
INLINE void multiply_columns(int rows, bool weights, const int8x16_t pairs[TILE_ROWS / 2], int c,
                             int8x16_t columns, ints sums[TILE_ROWS][TILE_VECTORS]) {
    UNROLLED_FOR (int i = 0; i < rows; i += 2) {
        ints *sum = &sums[i + c % 2][c / 2];
        *sum = weights ? vusmmlaq_s32(*sum, (uint8x16_t)pairs[i / 2], columns)
                       : vmmlaq_s32(*sum, pairs[i / 2], columns);
    }
}

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += DEPTH) {
        const int8_t *b = (const int8_t *)p.b + k * PANEL;
        keep_pace(p, 1, k, 2);
        int8x16_t pairs[TILE_ROWS / 2];
        load_row_pairs(pairs, rows, p, k);
        UNROLLED_FOR (int c = 0; c < PANEL / 2; c++)
            multiply_columns(rows, p.weights, pairs, c, vld1q_s8(b + c * 16), sums);
    }
}

// The low codes, then the high ones from a second load: a full tile has no registers for the rows of both.
INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 2 * DEPTH) {
        keep_pace(p, 1, k >> 1, 2);
        UNROLLED_FOR (int high = 0; high < 2; high++) {
            const int8_t *b = (const int8_t *)p.b + k * (PANEL / 2);
            __asm__ volatile("" : "+r"(b)::"memory");
            int8x16_t pairs[TILE_ROWS / 2];
            load_row_pairs(pairs, rows, p, k + high * DEPTH);
            UNROLLED_FOR (int c = 0; c < PANEL / 2; c++)
                multiply_columns(rows, p.weights, pairs, c, codes_of(vld1q_s8(b + c * 16), high, true), sums);
        }
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) {
    UNROLLED_FOR (int i = 0; i < rows; i += 2)
        UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {
            const int64x2_t left = (int64x2_t)sums[i][j], right = (int64x2_t)sums[i + 1][j];
            sums[i][j] = (ints)vzip1q_s64(left, right), sums[i + 1][j] = (ints)vzip2q_s64(left, right);
        }
}

// The first row's turn does both rows, with a register for each two outputs.
INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    if (!row) sums->of[0][0] = load_rounder(), sums->of[0][1] = load_rounder();
    (void)width, (void)start;
}

INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    if (!row)
        __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums->of[0][word % 2]) : "w"(x), "w"(codes));
    (void)width;
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    const int64x2_t left = (int64x2_t)sums->of[0][0], right = (int64x2_t)sums->of[0][1];
    return (void)width, (void)start, (ints)(row ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
}

#include "table.h"
DEFINE_ISA(cpu_neon_i8mm, "neon_i8mm");
