// Plain NEON, as on a Cortex-A53: bytes are widened as they are loaded, then multiplied by one lane of a
// register that holds four 16-bit operands of a row.
#define DEPTH 1
#define OPERAND_BITS 16
#define VALUE_BIAS 0
#include "neon.h"

// The lane is part of the instruction, so it cannot be a loop's variable.
#define MULTIPLY_LANE(lane)                                                                                  \
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j += 2) {                                                    \
        const int16x8_t columns = vmovl_s8(vld1_s8(b + lane * PANEL + j * LANES));                           \
        UNROLLED_FOR (int i = 0; i < rows; i++) {                                                            \
            sums[i][j] = vmlal_lane_s16(sums[i][j], vget_low_s16(columns), four[i], lane);                   \
            sums[i][j + 1] = vmlal_high_lane_s16(sums[i][j + 1], columns, four[i], lane);                    \
        }                                                                                                    \
    }

INLINE void multiply_int8(int rows, int panels, product p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 4) {
        const int8_t *b = (const int8_t *)p.b + k * PANEL;
        prefetch(b, p.ahead);
        int16x4_t four[TILE_ROWS];
        UNROLLED_FOR (int i = 0; i < rows; i++) four[i] = vld1_s16((const operand *)p.a + i * p.a_stride + k);
        MULTIPLY_LANE(0) MULTIPLY_LANE(1) MULTIPLY_LANE(2) MULTIPLY_LANE(3)
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

#include "../flash.h"
DEFINE_ISA(cpu_neon, "neon");
