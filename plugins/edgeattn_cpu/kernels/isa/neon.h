// What the three NEON sets share. A tile is 6 rows by 16 columns, in 24 registers.
#include <arm_neon.h>

#define LANES 4
#define TILE_PANELS 1
#define KEY_BIAS 0
#define SIGNED_CODES 1
#define FOLDS_BIAS 0
#include "../vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats max_floats(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE bits max_bits(bits a, bits b) { return vmaxq_u32(a, b); }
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
INLINE void load_row_pairs(int8x16_t pairs[TILE_ROWS / 2], int rows, product p, int64_t k) {
    UNROLLED_FOR (int i = 0; i < rows; i += 2) {
        const operand *first = (const operand *)p.a + i * p.a_stride + k;
        const operand *second = i + 1 < rows ? first + p.a_stride : first;
        pairs[i / 2] = vcombine_s8(vld1_s8((const int8_t *)first), vld1_s8((const int8_t *)second));
    }
}
