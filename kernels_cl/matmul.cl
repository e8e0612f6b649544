// Rows of x times a weight matrix, with an RMS norm before it, and a bias, an activation or a gate after it.
//
// A slab of x lies in local memory, where all threads read the same address at once. Each weight goes from
// its buffer straight to the one thread that needs it, which has ROWS sums for each of its WIDE outputs.
// Prefill builds it with many rows. Decode builds it with one, and SPLITS threads then share an output.
//
// The grid is (tiles of panels, tiles of rows). A gated matrix has a panel of gates, then one of what they gate.

#include "activation.h"
#include "matrix.h"
#include "vectors.h"

CONSTANT(0, THREADS)
CONSTANT(1, SPLITS)
CONSTANT(2, WIDE)  // even
CONSTANT(3, ROWS)
CONSTANT(4, SLAB)  // the steps of a row that local memory holds at once

DERIVED(SUMS, WIDE * ROWS)
#define OWNERS (THREADS / SPLITS)  // threads with outputs of their own
#define PARTS (THREADS / ROWS)     // threads that load a row
#define PITCH (SLAB * STEP_QUADS)
#define SPLIT (SPLITS == 1 ? 0 : THREAD / OWNERS)
#define LANE (THREAD % PANEL)
#define FIRST_PANEL ((GROUP(0) * (OWNERS / PANEL) + THREAD % OWNERS / PANEL) * WIDE)
#define FIRST_ROW (args.first_row + GROUP(1) * ROWS)

// Mirrors edgeattn.gpu.model.commands.
STRUCT(Args) {
    Matrix matrix;
    int panels, gated;
    int gain_at, bias_at;  // in `words`, where 0 means none
    float epsilon;         // negative for no norm
    int first_row, end_row;
    int function;
    float before, after;
    int pitch, first_column, columns;  // of y
    int residual;
};

// `chunks` and `words` are the same buffer. edgeattn.gpu.model.tiling.Tile.local_bytes adds up the locals.
#define BUFFERS(reads, writes) reads(0, float, x) reads(1, uint4, chunks) reads(2, uint, words) writes(3, float, y)
#define LOCALS(array)                                                \
    array(float4, slab, ROWS * PITCH) array(float, squares, THREADS) \
    array(float, factors, ROWS) array(float, shares, SPLITS == 1 ? 1 : THREADS * SUMS)
DECLARE

// Returns the sum of the squares of this thread's part.
INLINE float load_slab(BOUND int first_quad, int quads) {
    int r = THREAD / PARTS, inputs = args.matrix.inputs, at = min(FIRST_ROW + r, args.end_row - 1) * inputs;
    float sum = 0.0f;
    for (int quad = THREAD % PARTS; quad < quads; quad += PARTS) {
        float four[4];
        UNROLL for (int i = 0; i < 4; i++) {
            int k = 4 * (first_quad + quad) + i;
            four[i] = k < inputs ? x[at + k] : 0.0f;
        }
        float4 some = FLOATS_AT(four, 0);
        sum = add_dot(sum, some, some);
        if (args.gain_at != 0) some *= as_float4(chunks[args.gain_at / 4 + first_quad + quad]);
        slab[r * PITCH + quad] = some;
    }
    return sum;
}

INLINE void multiply_step(BOUND INOUT(float, sums, SUMS), int first_quad, int in_slab) {
    uint4 chunk[WIDE];
    uint scale[WIDE];
    UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) {
        float4 weights[WIDE];
        UNROLL for (int w = 0; w < WIDE; w++) {
            int panel = min(FIRST_PANEL + w, args.panels - 1);
            if (quad % CHUNK_QUADS == 0)
                chunk[w] = chunks[chunk_index(args.matrix, panel, LANE, first_quad + quad)];
            if (quad == 0 || (quad == 4 && args.matrix.block_shift == 4))
                scale[w] = BITS > 8 ? 0u : words[scale_index(args.matrix, panel, LANE, first_quad + quad)];
            weights[w] = weights_of(chunk[w], quad % CHUNK_QUADS, scale[w]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            float4 some = slab[r * PITCH + in_slab + quad];
            UNROLL for (int w = 0; w < WIDE; w++) sums[r * WIDE + w] = add_dot(sums[r * WIDE + w], some, weights[w]);
        }
    }
}

INLINE void put(BOUND int r, int column, float value) {
    int at = (FIRST_ROW + r) * args.pitch + args.first_column + column;
    if (column < args.columns) y[at] = args.residual != 0 ? y[at] + value : value;
}

INLINE void finish(BOUND INOUT(float, totals, SUMS)) {
    for (int w = 0; w < WIDE && FIRST_PANEL + w < args.panels; w += 2) {
        int column = (FIRST_PANEL + w) * PANEL + LANE;
        float bias = args.bias_at != 0 ? as_float(words[args.bias_at + column]) : 0.0f;
        float next_bias = args.bias_at != 0 ? as_float(words[args.bias_at + column + PANEL]) : 0.0f;
        for (int r = 0; r < min(ROWS, args.end_row - FIRST_ROW); r++) {
            float first = totals[r * WIDE + w] * factors[r] + bias;
            float second = totals[r * WIDE + w + 1] * factors[r] + next_bias;
            first = args.after * activated(args.function, args.before * first);
            if (args.gated != 0) {
                put(PASS r, (FIRST_PANEL + w) / 2 * PANEL + LANE, first * second);
            } else {
                put(PASS r, column, first);
                put(PASS r, column + PANEL, args.after * activated(args.function, args.before * second));
            }
        }
    }
}

KERNEL {
    float sums[SUMS], square = 0.0f;
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0.0f;
    for (int first = 0; first < steps_of(args.matrix); first += SLAB) {
        int count = min(SLAB, steps_of(args.matrix) - first);
        if (first > 0) SYNC();
        square += load_slab(PASS first * STEP_QUADS, count * STEP_QUADS);
        squares[THREAD] = square;
        SYNC();
        if (FIRST_PANEL < args.panels)
            for (int step = SPLIT; step < count; step += SPLITS)
                multiply_step(PASS sums, (first + step) * STEP_QUADS, step * STEP_QUADS);
    }

    if (THREAD < ROWS) {
        float total = 0.0f;
        for (int i = 0; args.epsilon >= 0.0f && i < PARTS; i++) total += squares[THREAD * PARTS + i];
        factors[THREAD] = args.epsilon < 0.0f ? 1.0f : rsqrt(total / convert_float(args.matrix.inputs) + args.epsilon);
    }
    if (SPLITS > 1) UNROLL for (int i = 0; i < SUMS; i++) shares[i * THREADS + THREAD] = sums[i];
    SYNC();
    if (SPLIT > 0) return;
    float totals[SUMS];  // a copy, because an array that is indexed in a loop cannot stay in registers
    UNROLL for (int i = 0; i < SUMS; i++) {
        totals[i] = sums[i];
        for (int other = 1; other < SPLITS; other++) totals[i] += shares[i * THREADS + other * OWNERS + THREAD];
    }
    finish(PASS totals);
}
