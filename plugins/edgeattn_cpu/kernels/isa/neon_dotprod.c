// NEON with sdot and udot, as on a Cortex-A76 or A55. Neither mixes signs, so values are stored with 128
// added and meet the unsigned weights in udot. One load of a row's operands feeds 16 instructions.
#define DEPTH 4
#define OPERAND_BITS 8
#define VALUE_BIAS 128
#define WIDENS_CODES 1
#define UNIT 4
#define SIGNED_WIDTHS (4 | 8)
#define INT8_ROWS 6
#define ROOM_FOR_TOTALS 1
#include "neon.h"

// The tile and the rows' operands leave two registers, too few for the copies that GCC makes around the
// intrinsics. The lane is part of the instruction, so it cannot be a loop's variable.
#define DOT(instruction, lane)                                                                               \
    __asm__(instruction " %0.4s, %1.16b, %2.4b[%3]"                                                          \
            : "+w"(sums[i][j])                                                                               \
            : "w"(columns), "w"(vld1q_s8(a + i * p.a_stride)), "i"(lane))

#define MULTIPLY_COLUMNS(lane, from)                                                                         \
    UNROLLED_FOR (int i = 0; i < rows; i++) {                                                                \
        const int8x16_t columns = from;                                                                      \
        if (p.weights)                                                                                       \
            DOT("udot", lane);                                                                               \
        else                                                                                                 \
            DOT("sdot", lane);                                                                               \
    }

#define MULTIPLY_LANE(lane)                                                                                  \
    keep_pace(p, 1, k + lane * DEPTH, 1);                                                                    \
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {                                                       \
        const int8x16_t bytes = vld1q_s8(b + lane * 64 + j * 16);                                            \
        MULTIPLY_COLUMNS(lane, bytes)                                                                        \
    }

// One load of codes serves two lanes.
#define MULTIPLY_TWO_LANES(lane)                                                                             \
    keep_pace(p, 1, (k + lane * DEPTH) >> 1, 1);                                                             \
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {                                                       \
        const int8x16_t both = vld1q_s8(b + lane * 32 + j * 16), high = codes_of(both, true, false);         \
        MULTIPLY_COLUMNS(lane + 1, high)                                                                     \
        const int8x16_t low = codes_of(both, false, rows < TILE_ROWS);                                       \
        MULTIPLY_COLUMNS(lane, low)                                                                          \
    }

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 16) {
        const int8_t *b = (const int8_t *)p.b + k * PANEL;
        const operand *a = (const operand *)p.a + k;
        MULTIPLY_LANE(0) MULTIPLY_LANE(1) MULTIPLY_LANE(2) MULTIPLY_LANE(3)
    }
}

INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 16) {
        const int8_t *b = (const int8_t *)p.b + k * (PANEL / 2);
        const operand *a = (const operand *)p.a + k;
        MULTIPLY_TWO_LANES(0) MULTIPLY_TWO_LANES(2)
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

// Loads and copies take different pipes, so each does half.
INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    if (row)
        __asm__ volatile("mov %0.16b, %1.16b" : "=w"(sums->of[1][0]) : "w"(sums->of[0][0]));
    else
        sums->of[0][0] = load_rounder();
    (void)width, (void)start;
}

INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    BY_LANE("sdot %0.4s, %1.16b, %2.4b", sums->of[row][0], codes, x, lane_of(row, word))
    (void)width;
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    return (void)width, (void)start, sums->of[row][0];
}

#include "table.h"
DEFINE_ISA(cpu_neon_dotprod, "neon_dotprod");
