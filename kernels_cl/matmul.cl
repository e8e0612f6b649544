// Rows of x times a weight matrix, with an RMS norm before it, and a bias, an activation or a gate after it.
//
// A slab of x lies in local memory, where neighbouring threads read the same address at once. Each weight goes
// from its buffer straight to the one thread that needs it, which has ROWS sums for each of its WIDE outputs.
// Prefill builds it with several rows. Decode builds it with one, and the host then says for each matrix how
// many threads share an output, so that a small matrix still makes many groups.
//
// The switches choose the arithmetic. Where that rounds x, it does so on the way into the slab, and so takes
// no dispatch of its own. The grid is (tiles of pairs, tiles of rows).

#include "matmul_args.h"

CONSTANT(4, PAIRS)    // of a thread
CONSTANT(5, SHARING)  // whether threads may share an output. If not, all of them are at the same step

DERIVED(WIDE, 2 * PAIRS)
DERIVED(SUMS, WIDE * ROWS)
DERIVED(SPAN, REGULAR != 0 ? 32 : 16)  // inputs that share one scale of the weights, and one of a rounded x
#define PARTS (THREADS / ROWS)    // threads that load a row
#define OWNERS (SHARING != 0 ? args.owners : THREADS)
#define SPLITS (SHARING != 0 ? args.splits : 1)

// edgeattn.gpu.model.tiling.Tile.local_bytes adds up the locals. The slab is [parts of a row][ROWS].
#if INTEGER_DOT || MIXED_DOT
#define SLAB_LOCALS(array) array(uint4, slab, SLAB * 2 * ROWS) array(float2, measures, SLAB * STEP / SPAN * ROWS)
#elif FP16
#define SLAB_LOCALS(array) array(half4, slab, SLAB * 8 * ROWS) array(float, measures, SLAB * STEP / SPAN * ROWS)
#else
#define SLAB_LOCALS(array) array(float4, slab, SLAB * 8 * ROWS)
#endif
#define LOCALS(array)                                                             \
    SLAB_LOCALS(array) array(float, squares, THREADS) array(float, factors, ROWS) \
    array(float, shares, SHARING != 0 ? THREADS * WIDE : 1)
DECLARE

#include "matmul_ends.h"

// Where the weights of each of a thread's outputs start.
#define PLACES INOUT(int, chunks_at, WIDE), INOUT(int, scales_at, WIDE)

// Those that a step's input `k` meets.
INLINE uint4 load_chunk(BOUND int at, int step, int k) { return chunks[at + (step * STEP_CHUNKS + k / CHUNK) * PANEL]; }
INLINE uint load_scale(BOUND int at, int step, int k) {
    return words[at + ((step * STEP + k) >> args.matrix.block_shift) * PANEL];
}

// Each arithmetic has:
//     STAGED      the inputs that a thread puts into the slab at a time
//     stage       which does that, and returns the sum of their squares
//     multiply    which adds one step to the sums
#if INTEGER_DOT || MIXED_DOT
#include "matmul_dots.h"
#elif FP16
#include "matmul_halves.h"
#else
#include "matmul_floats.h"
#endif

// The first sum. The others move up, because an array that is indexed in a loop cannot stay in registers.
INLINE float take(INOUT(float, sums, SUMS)) {
    float first = sums[0];
    UNROLL for (int i = 1; i < SUMS; i++) sums[i - 1] = sums[i];
    return first;
}

KERNEL {
    int split = SHARING != 0 ? THREAD / OWNERS : 0, first_pair = GROUP(0) * OWNERS * PAIRS + THREAD - split * OWNERS;
    int chunks_at[WIDE], scales_at[WIDE];
    UNROLL for (int w = 0; w < WIDE; w++) {
        int column = column_of(min(first_pair + w / 2 * OWNERS, args.pairs - 1)) + w % 2 * PANEL;
        chunks_at[w] = first_chunk(args.matrix, column);
        scales_at[w] = first_scale(args.matrix, column);
    }

    squares[THREAD] = 0.0f;
    float sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0.0f;
    for (int first = 0; first < steps_of(args.matrix); first += SLAB) {
        int count = min(SLAB, steps_of(args.matrix) - first);
        if (first > 0) SYNC();
        ROLLED for (int part = THREAD / ROWS; part < count * (STEP / STAGED); part += PARTS)
            squares[THREAD] += stage(PASS THREAD % ROWS, first * (STEP / 4) + part * (STAGED / 4), part);
        SYNC();
        if (first_pair < args.pairs && split < SPLITS)
            ROLLED for (int step = split; step < count; step += SPLITS)
                multiply(PASS sums, chunks_at, scales_at, first + step, step);
    }

    if (THREAD < ROWS) {
        int parts = args.epsilon < 0.0f ? 0 : min(PARTS, steps_of(args.matrix) * (STEP / STAGED));
        float total = 0.0f;
        for (int part = 0; part < parts; part++) total += squares[part * ROWS + THREAD];
        factors[THREAD] = norm_factor(PASS total);
    }
    if (SHARING != 0) UNROLL for (int w = 0; w < WIDE; w++) shares[w * THREADS + THREAD] = sums[w];
    SYNC();
    if (split > 0) return;
    for (int other = 1; other < SPLITS; other++)
        UNROLL for (int w = 0; w < WIDE; w++) sums[w] += shares[w * THREADS + other * OWNERS + THREAD];

    ROLLED for (int i = 0; i < ROWS * PAIRS; i++) {
        float factor = factors[i / PAIRS], first = take(sums), second = take(sums);
        finish(PASS i / PAIRS, first_pair + i % PAIRS * OWNERS, first * factor, second * factor);
    }
}
