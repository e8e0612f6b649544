// NEON with sdot and udot, as on a Cortex-A76 or A55. Neither mixes signs, so values are stored with 128
// added and meet the unsigned weights in udot. One load of a row's operands feeds 16 instructions.
#define DEPTH 4
#define OPERAND_BITS 8
#define VALUE_BIAS 128
#include "neon.h"

// The lane is part of the instruction, so it cannot be a loop's variable.
#define MULTIPLY_LANE(lane)                                                                                  \
    prefetch(b + lane * 64, p.ahead);                                                                        \
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {                                                       \
        const int8x16_t columns = vld1q_s8(b + lane * 64 + j * 16);                                          \
        UNROLLED_FOR (int i = 0; i < rows; i++)                                                              \
            sums[i][j] = p.weights ? (ints)vdotq_laneq_u32((bits)sums[i][j], (uint8x16_t)columns,            \
                                                           (uint8x16_t)a[i], lane)                           \
                                   : (ints)vdotq_laneq_s32(sums[i][j], columns, a[i], lane);                       \
    }

INLINE void multiply_int8(int rows, int panels, product p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 16) {
        const int8_t *b = (const int8_t *)p.b + k * PANEL;
        int8x16_t a[TILE_ROWS];
        UNROLLED_FOR (int i = 0; i < rows; i++) a[i] = vld1q_s8((const operand *)p.a + i * p.a_stride + k);
        MULTIPLY_LANE(0) MULTIPLY_LANE(1) MULTIPLY_LANE(2) MULTIPLY_LANE(3)
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

#include "../flash.h"
DEFINE_ISA(cpu_neon_dotprod, "neon_dotprod");
