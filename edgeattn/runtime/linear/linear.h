// edgeattn.linear.Linear: a product with quantised weights, and what stands before and after it in a decoder.
// graph/linear.py describes the node.
//
//   op.c        checks a node, and cuts a call into tasks
//   scales.c    keeps the scales in half the bytes, where that changes none
//   kernels.h   the algorithm, written once and compiled by each instruction set's file
//
// Codes are read where the model's file is mapped, in MatMulNBits' layout: they are not repacked or copied.
#ifndef EDGEATTN_LINEAR_H
#define EDGEATTN_LINEAR_H

#include <stdbool.h>
#include <stdint.h>

enum {
    BLOCK = 32,      // inputs that share a scale, in the weights and in the activations
    MAX_LANES = 16,  // no instruction set has more floats in a register
    TASK_ROWS = 264, // the most rows that share one unpacking of the weights
};

// A column is one output's weights. Each is (code - 2^(bits - 1)) * its block's scale.
// A word is four bytes of codes, so a block has `bits` words. Of two 4-bit codes, the first is the low half.
typedef struct {
    const char *codes;  // [column][block][word]
    const char *scales; // [column][block]: float32, or float16 with MAX_LANES more after the last
} matrix;

// One row of x, rounded to int8. Each array is padded with zeros to a multiple of MAX_LANES blocks.
typedef struct {
    int32_t
        *operands[2]; // [word]: the four that meet a word's low halves or whole bytes; then its high halves
    float *scales;    // [block]
    int32_t *offsets; // [block]: what takes the codes' 2^(bits - 1) out of the block's sum
} rounded_row;

// out = silu(n gate) * (n weights) + addend, where n is x after an RMS norm. NULL leaves a part out.
typedef struct {
    int64_t bits, blocks, columns, scale_bytes;
    matrix weights, gate;
    const float *norm;
    float epsilon;

    int64_t rows;
    const float *x, *addend;
    int64_t addend_stride; // 0 for a bias
    char *rounded;
    float *out;
} linear;

typedef struct {
    int64_t first, end;
} span;

typedef struct linear_isa {
    const char *name;
    void (*round)(const linear *, span rows);
    void (*multiply)(const linear *, span rows, span columns);
    bool (*halve)(const float *from, int64_t count, uint16_t *to); // whether all are finite and exact
} linear_isa;

// Points `l` at its scales in float16, and returns their memory to be freed. Or NULL, with `l` as it was.
void *halve_scales(const linear_isa *, linear *l);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t padded_blocks(const linear *l) { return (l->blocks + MAX_LANES - 1) & -MAX_LANES; }
static inline int64_t rounded_bytes(const linear *l) { return padded_blocks(l) * (BLOCK + 8); }

static inline rounded_row rounded_at(const linear *l, int64_t row) {
    const int64_t blocks = padded_blocks(l);
    int32_t *start = (int32_t *)(l->rounded + row * rounded_bytes(l));
    return (rounded_row){{start, start + 4 * blocks}, (float *)start + 8 * blocks, start + 9 * blocks};
}

#endif
