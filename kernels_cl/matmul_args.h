// What every matmul kernel is given.

#include "activation.h"
#include "matrix.h"
#include "vectors.h"

CONSTANT(0, THREADS)
CONSTANT(1, ROWS)     // of a group
CONSTANT(2, SLAB)     // the steps of each row that local memory holds at once
CONSTANT(3, REGULAR)  // 1 if the inputs are whole steps, and no step has two blocks

#define FIRST_ROW (args.first_row + GROUP(1) * ROWS)

// Mirrors edgeattn.gpu.model.commands.
STRUCT(Args) {
    Matrix matrix;
    int pairs, gated;      // a pair is an output and the one a panel later, which a gate multiplies
    int gain_at, bias_at;  // in `words`, where 0 means none
    float epsilon;         // negative for no norm
    int first_row, end_row;
    int function;
    float before, after;
    int pitch, first_column, columns;  // of y
    int residual;
    int owners, splits;  // a decode's threads with pairs of their own, and how many times the group has those
};

// `x` and `x_fours` are the same buffer, and so are `chunks` and `words`.
#define BUFFERS(reads, writes)                                                                \
    reads(0, float, x) reads(1, float4, x_fours) reads(2, uint4, chunks) reads(3, uint, words) \
    writes(4, float, y)
