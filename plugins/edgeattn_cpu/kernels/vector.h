// Vectors of LANES floats, in the extensions that GCC and Clang share, and what each instruction set
// must define on them. Its file first says:
//
//   LANES                  floats in a register
//   TILE_PANELS            panels in a register tile of TILE_ROWS rows
//   DEPTH                  int8 elements that one instruction sums into a lane
//   OPERAND_BITS           8 or 16: how finely queries and softmax weights are quantized
//   KEY_BIAS, VALUE_BIAS   128 where that side of the dot product must be unsigned, else 0
//   PAIRS_SATURATE         optional: two adjacent products are summed in 16 bits
//   WIDENS_CODES           optional: multiplying 4-bit codes is slower than bytes, for their unpacking
//   VECTOR_REGISTER        optional: how inline assembly asks for one
//
// and for the matmuls:
//
//   UNIT                   bytes of one output's codes that one instruction takes
//   SIGNED_WIDTHS          4 | 8, 8 or 0: the codes that are packed signed, with their usual zero taken off
//   PAIRED_ROWS            1 where an instruction picks its activations from a register that holds two rows'
//   SHARED_VECTORS         vectors of outputs in a tile of several rows
//   INT8_ROWS              rows in that tile with int8 activations; with floats it has TILE_ROWS
//   ROOM_FOR_TOTALS        1 where registers hold a tile's float totals beside its integer sums
//   FOLDS_BIAS             1 where a multiply-add is fused, and can overwrite a factor
#include <math.h>
#include <string.h>

#include "cpu.h"

#ifdef __SANITIZE_ADDRESS__ // with a check at every access, unrolled tiles take minutes to compile
#define INLINE static inline
#define UNROLLED_FOR for
#elif defined(__clang__) // given a count, it would unroll before inlining, while the bounds are still unknown
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#endif
#define ROLLED_FOR _Pragma("GCC unroll 1") for

#ifndef WIDENS_CODES
#define WIDENS_CODES 0
#endif
#ifndef PAIRS_SATURATE
#define PAIRS_SATURATE 0
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

#if OPERAND_BITS == 8
typedef int8_t operand; // softmax weights use it as unsigned
enum { QUERY_STEPS = 127, WEIGHT_STEPS = 255 };
#else
typedef int16_t operand;
enum { QUERY_STEPS = 32767, WEIGHT_STEPS = 32767 };
#endif

enum { PANEL_VECTORS = PANEL / LANES, TILE_VECTORS = TILE_PANELS * PANEL_VECTORS };

// One attention matmul's inputs: rows of `a`, times panels of `b` that are `depth` deep.
typedef struct {
    const void *a;
    int64_t a_stride; // elements
    const char *b;
    int64_t b_stride;  // bytes from one panel to the next
    int64_t depth;     // for integers, a multiple of 16
    const char *ahead; // where its share of prefetching starts
    bool weights;      // a holds softmax weights and b values; otherwise queries and keys
} matmul_args;

// The sums of two rows of int8 activations with a vector of outputs, in any form that suits the set.
typedef struct {
    ints of[2][2];
} pair_sums;

INLINE floats multiply_add(floats a, floats b, floats c); // rounded alike wherever it is inlined
INLINE floats max_floats(floats a, floats b);             // b where either is NaN, or NaN
INLINE bits max_bits(bits a, bits b);
INLINE ints load_octets(const uint8_t *from);
INLINE floats load_bfloats(const void *from);
INLINE floats load_halves(const void *from);
INLINE void store_halves(void *to, floats x);
INLINE void store_operands(operand *to, const ints x[PANEL_VECTORS]); // the low bits of each
// sums += a * b, in any order that `settle` then turns into [row][column].
INLINE void multiply_int8(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]);
// The same with 4-bit codes from 0 to 15, which have no bias.
INLINE void multiply_int4(int rows, int panels, matmul_args p, ints sums[TILE_ROWS][TILE_VECTORS]);
INLINE void settle(int rows, ints sums[TILE_ROWS][TILE_VECTORS]);

// A matmul's sum for one row of a pair. `x` has the row's word `word` in every lane; with PAIRED_ROWS, it has
// that word and its neighbour for the first row, then for the second.
INLINE void add_float_products(floats *sum, int row, floats weights, ints x, int word);
// With int8 it is start + codes . activations, in three steps. `width` is the codes' bits. They come a byte
// each, as [output][UNIT]. A set adds the start first or last. With signed codes it is ROUNDER.
INLINE void start_sum(int width, pair_sums *sums, int row, ints start);
INLINE void add_products(int width, pair_sums *sums, int row, ints codes, ints x, int word);
INLINE ints finish_sum(int width, const pair_sums *sums, int row, ints start);

// Four bytes, in each lane.
INLINE ints splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word - (ints){0};
}

INLINE floats splat(float x) { return x - (floats){0}; }

// Typed as floats, so that the compiler knows that a store leaves sizes and pointers alone.
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
INLINE floats load(const float *from) { return *(const unaligned *)from; }
INLINE void store(float *to, floats x) { *(unaligned *)to = x; }

// For whole cache lines that will not be read soon. x86 would first fetch each from memory, where
// Arm notices by itself. Other threads may see them only after `finish_streaming`.
#if defined __x86_64__ && defined VECTOR_REGISTER
INLINE void store_streaming(float *to, floats x) {
    __asm__ volatile("vmovntps %1, %0" : "=m"(*(floats *)to) : VECTOR_REGISTER(x));
}
INLINE void finish_streaming(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
INLINE void store_streaming(float *to, floats x) { store(to, x); }
INLINE void finish_streaming(void) {}
#endif

INLINE floats load_bytes(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats keep_where(ints condition, floats x) { return (floats)(condition & (ints)x); }

// On x86, into the second cache: the first keeps too few misses in flight, and gets half the bandwidth.
INLINE void prefetch(const void *address, int64_t ahead) {
#ifdef __x86_64__
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
#else
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)ahead));
#endif
}

// A decode is bound by memory, which is fastest when asked in order and without a pause. So while a slab is
// worked on, the one a block later is prefetched from front to back: by the keys' matmul, by the softmax,
// then by the values' matmul. An integer matmul takes 3/4 of what it reads, and leaves the rest to the
// softmax.
INLINE int64_t paced(element_type type, int64_t bytes_read) {
    return has_scales(type) ? bytes_read / 4 * 3 : bytes_read;
}

// Prefetches in step with reading `lines` cache lines, from depth `k` on, of each int8 panel. With
// 4-bit codes, `k` is half the depth.
INLINE void keep_pace(matmul_args p, int panels, int64_t k, int lines) {
    UNROLLED_FOR (int line = 0; line < lines * panels; line++)
        prefetch(p.ahead, k * paced(INT8, panels * PANEL) + line * paced(INT8, 64));
}

INLINE ints lane_numbers(void) {
    ints numbers = {0}; // not loaded from a table: shuffles are quick only if the compiler knows them
    UNROLLED_FOR (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Lane i of the result is lane i ^ distance.
INLINE floats swap_lanes(floats x, int distance) {
#ifdef __clang__
    floats swapped = x;
    UNROLLED_FOR (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

INLINE float sum_of_lanes(floats x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2) x += swap_lanes(x, distance);
    return x[0];
}

// In each four lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
INLINE floats add_neighbours(floats a, floats b) {
#ifdef __clang__
    floats even = a, odd = a;
    UNROLLED_FOR (int i = 0; i < LANES; i++) {
        const int from = (i & -4) + (i & 1) * 2;
        even[i] = (i & 2 ? b : a)[from], odd[i] = (i & 2 ? b : a)[from + 1];
    }
    return even + odd;
#else
    const ints i = lane_numbers(), from = (i & -4) + (i & 1) * 2 + (i & 2) * (LANES / 2);
    return __builtin_shuffle(a, b, from) + __builtin_shuffle(a, b, from + 1);
#endif
}

// `sum_of_lanes` of four vectors, in the first four lanes.
INLINE floats sums_of_lanes(const floats x[4]) {
    floats sums = add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
    UNROLLED_FOR (int distance = 4; distance < LANES; distance *= 2) sums += swap_lanes(sums, distance);
    return sums;
}

INLINE float max_of_lanes(floats x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2)
        x = max_floats(x, swap_lanes(x, distance));
    return x[0];
}

// Magnitudes are compared as integers, under which NaN is the largest and so is never lost.
INLINE float largest_magnitude(bits x) {
    UNROLLED_FOR (int distance = LANES / 2; distance; distance /= 2)
        x = max_bits(x, (bits)swap_lanes((floats)x, distance));
    return ((floats)x)[0];
}

// Lane i of the result is the larger of lanes i and i ^ distance: of `b` where i has that bit, else of `a`.
INLINE bits larger_of_two(bits a, bits b, int distance) {
    const bits of_b = (bits)((lane_numbers() & distance) != 0);
    return max_bits((a & ~of_b) | (b & of_b), (bits)swap_lanes((floats)((b & ~of_b) | (a & of_b)), distance));
}

// `largest_magnitude` of four vectors, in the first four lanes.
INLINE floats largest_magnitudes(const bits x[4]) {
    bits largest = larger_of_two(larger_of_two(x[0], x[1], 1), larger_of_two(x[2], x[3], 1), 2);
    UNROLLED_FOR (int distance = 4; distance < LANES; distance *= 2)
        largest = larger_of_two(largest, largest, distance);
    return (floats)largest;
}

// Adding this leaves the nearest integer in the low bits of a float below 2^22.
#define ROUNDER 0x1.8p23f

INLINE ints nearest(floats x) { return (ints)((bits)(x + ROUNDER) - (bits)splat(ROUNDER)); }

// (2^x - 1) / x on [-1/2, 1/2]. Times x, it is within 1e-7 of the truth, or 1e-4 if `rough`.
INLINE floats exp2_slope(floats x, bool rough, float factor) {
    if (rough) return (x * (0.05500892f * factor) + 0.24221096f * factor) * x + 0.69328293f * factor;
    floats y = x * (1.5353362e-4f * factor) + 1.3398874e-3f * factor;
    y = y * x + 9.6184374e-3f * factor;
    y = y * x + 5.5503325e-2f * factor;
    y = y * x + 2.4022648e-1f * factor;
    return y * x + 6.9314720e-1f * factor;
}

// 2^x for x <= 0. Below 2^-64.5 it is exactly 0, so hidden keys weigh nothing and no denormal slows a
// product.
INLINE floats exp2_floats(floats x, bool rough) {
    x = max_floats(splat(-65), x);
    floats whole = x + (ROUNDER + 65), fraction = x - (whole - (ROUNDER + 65));
    floats power = (floats)((bits)whole << 23); // 2^(whole + 65 - 127)
    return (exp2_slope(fraction, rough, 0x1p62f) * fraction + 0x1p62f) * power;
}

// Through e^2x - 1, which keeps its relative precision near 0: a large softcap multiplies any error.
INLINE floats tanh_floats(floats x) {
    x = -max_floats(splat(-30), -max_floats(splat(-30), x * (float)(2 * LOG2_E)));
    floats whole = x + (ROUNDER + 127), fraction = x - (whole - (ROUNDER + 127));
    floats power = (floats)((bits)whole << 23);
    floats grown = exp2_slope(fraction, false, 1) * fraction * power + (power - 1);
    return grown / (grown + 2);
}
