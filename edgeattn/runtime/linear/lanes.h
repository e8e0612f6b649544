// Vectors of LANES words, and what each instruction set must define on them. Its file first says:
//
//   LANES       floats in a register
//   TILE_ROWS   rows in a register tile, which is two vectors wide
#include <immintrin.h>
#include <stdbool.h>
#include <string.h>

#include "linear.h"

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

INLINE ints load_some(const void *from, int64_t count); // zeros after `count` words, which it does not touch
INLINE floats load_halves(const void *from);
INLINE void store_some(float *to, floats x, int64_t count);
INLINE floats permute(floats x, ints lanes);
INLINE floats add_pairs(floats a, floats b); // the sums of adjacent lanes: those of a, then those of b
INLINE void transpose(ints x[LANES]);

// A lane's sum of up to eight words of codes times operands is end_sum(add_word(...(start_sum(offset)))).
INLINE ints start_sum(int bits, int32_t offset);
INLINE ints add_word(int bits, ints sum, ints codes, ints operands);
INLINE ints end_sum(int bits, ints sum);
// add_word gets 8-bit codes with this bit flipped: 128 makes them signed, and their offsets 0.
INLINE int flipped_bit(void);

INLINE ints load(const void *from) {
    ints x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

// The greater where that is `bound`, so that a NaN stays one.
INLINE floats at_least(floats x, float bound) {
    const ints below = x < bound;
    return (floats)((below & (ints)splat(bound)) | (~below & (ints)x));
}

// x / (1 + 2^y) with y = -x log2(e), to 2e-7. 2^y is 2^whole times a polynomial of what is left.
INLINE floats silu(floats x) {
    const float rounder = 0x1.8p23f + 127;
    const floats y = at_least(-at_least(x * 1.44269504f, -126), -126), whole = y + rounder;
    const floats rest = y - (whole - rounder);
    floats power = rest * 1.5353362e-4f + 1.3398874e-3f;
    power = ((power * rest + 9.6184374e-3f) * rest + 5.5503325e-2f) * rest + 2.4022648e-1f;
    power = (power * rest + 6.9314720e-1f) * rest + 1;
    return x / (1 + power * (floats)(((ints)whole & 0xff) << 23));
}
