// Plain NEON, as on a Cortex-A53: bytes are widened as they are loaded, then multiplied by one lane of a
// register that holds four 16-bit operands each of two rows.
#define DEPTH 1
#define OPERAND_BITS 16
#define VALUE_BIAS 0
#define UNIT 4
#define SIGNED_WIDTHS 8
#define INT8_ROWS 4
#define ROOM_FOR_TOTALS 0
#include "neon.h"

// As intrinsics, GCC copies the sums from register to register. The lane is part of the instruction, so it
// cannot be a loop's variable.
#define MULTIPLY_ADD(lane)                                                                                   \
    __asm__("smlal %0.4s, %1.4h, %2.h[%3]" : "+w"(sums[i][j]) : "w"(columns), "x"(pair), "i"(lane));         \
    __asm__("smlal2 %0.4s, %1.8h, %2.h[%3]" : "+w"(sums[i][j + 1]) : "w"(columns), "x"(pair), "i"(lane))

#define MULTIPLY_LANE(lane, load)                                                                            \
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j += 2) {                                                    \
        const int16x8_t columns = load(b, lane, j * LANES);                                                  \
        UNROLLED_FOR (int i = 0; i < rows; i++) {                                                            \
            const int8x16_t pair = pairs[i / 2];                                                             \
            if (i % 2) {                                                                                     \
                MULTIPLY_ADD(4 + lane);                                                                      \
            } else {                                                                                         \
                MULTIPLY_ADD(lane);                                                                          \
            }                                                                                                \
        }                                                                                                    \
    }
#define MULTIPLY_LANES(load)                                                                                 \
    MULTIPLY_LANE(0, load) MULTIPLY_LANE(1, load) MULTIPLY_LANE(2, load) MULTIPLY_LANE(3, load)

// Eight columns at depth k, widened.
INLINE int16x8_t eight_bytes(const int8_t *b, int k, int column) {
    return vmovl_s8(vld1_s8(b + k * PANEL + column));
}

INLINE int16x8_t eight_codes(const int8_t *b, int k, int column) {
    uint16x8_t both = vmovl_u8(vld1_u8((const uint8_t *)b + k / 2 * PANEL + column));
    if (k % 2) return (int16x8_t)vshrq_n_u16(both, 4);
    __asm__("bic %0.8h, #0xf0" : "+w"(both));
    return (int16x8_t)both;
}

INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 4) {
        const int8_t *b = (const int8_t *)p.b + k * PANEL;
        keep_pace(p, 1, k, 1);
        int8x16_t pairs[TILE_ROWS / 2];
        load_row_pairs(pairs, rows, p, k);
        MULTIPLY_LANES(eight_bytes)
    }
}

INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]) {
    (void)panels;
    for (int64_t k = 0; k < p.depth; k += 4) {
        const int8_t *b = (const int8_t *)p.b + k * (PANEL / 2);
        keep_pace(p, 1, k >> 1, 1);
        int8x16_t pairs[TILE_ROWS / 2];
        load_row_pairs(pairs, rows, p, k);
        MULTIPLY_LANES(eight_codes)
    }
}

INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]) { (void)rows, (void)sums; }

// A row has a register for each two outputs. With 4-bit codes an output has four 16-bit lanes of it, which
// hold a whole group's products. With 8-bit codes it has two lanes of 32 bits.
INLINE void start_sum(int width, pair_sums *sums, int row, ints start) {
    (void)width, (void)start, sums->of[row][0] = sums->of[row][1] = (ints){0};
}

INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word) {
    const ints own = x[lane_of(row, word)] - (ints){0};
    ints *sum = sums->of[row], low, high;
    if (width == 4)
        __asm__ volatile("smlal %0.8h, %2.8b, %3.8b; smlal2 %1.8h, %2.16b, %3.16b"
                         : "+&w"(sum[0]), "+w"(sum[1])
                         : "w"(codes), "w"(own));
    else
        __asm__ volatile("smull %2.8h, %4.8b, %5.8b; smull2 %3.8h, %4.16b, %5.16b; sadalp %0.4s, %2.8h; "
                         "sadalp %1.4s, %3.8h"
                         : "+w"(sum[0]), "+w"(sum[1]), "=&w"(low), "=&w"(high)
                         : "w"(codes), "w"(own));
}

INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start) {
    const ints *sum = sums->of[row];
    if (width == 8) return start + vpaddq_s32(sum[0], sum[1]);
    return vpadalq_s16(start, vpaddq_s16((int16x8_t)sum[0], (int16x8_t)sum[1]));
}

#include "table.h"
DEFINE_ISA(cpu_neon, "neon");
