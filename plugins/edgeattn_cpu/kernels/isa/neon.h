// What the three NEON sets share. A tile is 6 rows by 16 columns, in 24 registers.
#include <arm_neon.h>

#define VECTOR_REGISTER "w"
#define LANES 4
#define TILE_PANELS 1
#define KEY_BIAS 0
#define PAIRED_ROWS 1
#define SHARED_VECTORS 2
#define FOLDS_BIAS 0
#include "../vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats max_floats(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE bits max_bits(bits a, bits b) { return vmaxq_u32(a, b); }
INLINE ints load_octets(const uint8_t *from) {
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)splat_word(from)))));
}
INLINE floats load_bfloats(const void *from) { return (floats)vshll_n_u16((uint16x4_t)vld1_u8(from), 16); }
INLINE floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(void *to, floats x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }

INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]) {
    const int16x8_t low = vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
    const int16x8_t high = vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]);
#if OPERAND_BITS == 8
    vst1q_s8(to, vuzp1q_s8((int8x16_t)low, (int8x16_t)high));
#else
    vst1q_s16(to, low), vst1q_s16(to + 8, high);
#endif
}

// Eight bytes of each row from element k on, two rows to a register. An odd last row is there twice.
INLINE void load_row_pairs(int8x16_t pairs[TILE_ROWS / 2], int rows, matmul_args p, int64_t k) {
    UNROLLED_FOR (int i = 0; i < rows; i += 2) {
        const operand *first = (const operand *)p.a + i * p.a_stride + k;
        const operand *second = i + 1 < rows ? first + p.a_stride : first;
        pairs[i / 2] = vcombine_s8(vld1_s8((const int8_t *)first), vld1_s8((const int8_t *)second));
    }
}

// The low or the high codes of 16 bytes, in one step. As an intrinsic, the mask would take a register that a
// full tile does not have, and then the low codes take two.
INLINE int8x16_t codes_of(int8x16_t both, bool high, bool has_room) {
    if (high) return (int8x16_t)vshrq_n_u8((uint8x16_t)both, 4);
    if (has_room) return both & 15;
    __asm__("bic %0.8h, #0xf0; bic %0.8h, #0xf0, lsl 8" : "+w"(both));
    return both;
}

// sum += a * one lane of b. The lane is part of the instruction, so each has its own case.
#define ONE_LANE(text, sum, a, b, lane)                                                                      \
    case lane: __asm__ volatile(text "[" #lane "]" : "+w"(sum) : "w"(a), "w"(b)); break;
#define BY_LANE(text, sum, a, b, lane)                                                                       \
    switch (lane) {                                                                                          \
        ONE_LANE(text, sum, a, b, 0)                                                                         \
        ONE_LANE(text, sum, a, b, 1) ONE_LANE(text, sum, a, b, 2) ONE_LANE(text, sum, a, b, 3)               \
    }

INLINE int lane_of(int row, int word) { return 2 * row + word % 2; }

INLINE void add_float_products(floats *sum, int row, floats weights, ints x, int word){
    BY_LANE("fmla %0.4s, %1.4s, %2.s", *sum, weights, x, lane_of(row, word))}

// Where the sums of signed codes start. A load leaves the vector pipes free, which a copy does not.
INLINE ints load_rounder(void) {
    static const floats rounder = {ROUNDER, ROUNDER, ROUNDER, ROUNDER};
    ints x;
    __asm__ volatile("ldr %q0, %1" : "=w"(x) : "m"(rounder));
    return x;
}
