// A prefill's matmul on cooperative matrices, which only Vulkan has: float16 products, and float32 sums.
//
// Each thread brings one output's weights into local memory. Its subgroup then multiplies those of all its
// threads by the group's ROWS rows. To fit float16, each row of x and each output's weights are first
// measured, and scaled so that their largest is near 2^14. The grid is (tiles of pairs, tiles of rows).
//
// Float16 weights give float32 results: x is then the sum of two float16, and each of them is multiplied.

#include "matmul_args.h"
#include "matrix_halves.h"

CONSTANT(4, SIDE)      // of a matrix
CONSTANT(5, SUBGROUP)  // its threads

#define TERMS (BITS == 16 ? 2 : 1)
#define PARTS (THREADS / ROWS)  // threads that load a row
#define PITCH (4 * SLAB + 1)    // in eights of float16. The odd one spreads the rows over the memory's banks
#define TOP 16384.0f
DERIVED(DOWN, ROWS / SIDE)  // a subgroup's matrices of sums
DERIVED(ACROSS, SUBGROUP / SIDE)
DERIVED(SUMS, DOWN * ACROSS)

#define Rows coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
// Among the group's. Subgroups that are smaller than SUBGROUP repeat each other's work.
#define FIRST_OUTPUT (int(gl_SubgroupID * gl_SubgroupSize) & -SUBGROUP)

// edgeattn.gpu.model.tiling.Tile.local_bytes adds these up.
#define LOCALS(array)                                                                     \
    array(uint4, slab, TERMS * ROWS * PITCH) array(uint4, weights, THREADS * PITCH)       \
    array(float2, measures, THREADS) array(float, factors, ROWS) array(float, units, THREADS) \
    array(float, totals, SIDE * THREADS)
DECLARE

#include "matmul_ends.h"

// Returns what this thread's row is multiplied by on its way to float16. `factors` undoes it, and has the norm.
float measure_rows() {
    int r = THREAD / PARTS;
    float square = 0.0f;
    uint magnitude = LEAST_MAGNITUDE;
    for (int four = THREAD % PARTS; four < steps_of(args.matrix) * (STEP / 4); four += PARTS) {
        float4 some = load_four(r, four);
        square = add_dot(square, some, some);
        magnitude = raise_magnitude(magnitude, gained(some, four));
    }
    measures[THREAD] = make_float2(square, as_float(magnitude));
    SYNC();
    square = 0.0f;
    for (int part = 0; part < PARTS; part++) {
        square += measures[r * PARTS + part].x;
        magnitude = max(magnitude, as_uint(measures[r * PARTS + part].y));
    }
    if (THREAD % PARTS == 0) factors[r] = norm_factor(square) * (as_float(magnitude) / TOP);
    return TOP / as_float(magnitude);
}

// Returns the same for this thread's output, which `units` undoes.
float measure_weights(int column) {
    float unit = 1.0f;
#if BITS <= 8
    uint magnitude = LEAST_MAGNITUDE;
    for (int block = 0; block < blocks_of(args.matrix); block++)
        magnitude = max(magnitude, words[first_scale(args.matrix, column) + block * PANEL] & 0x7fffffffu);
    unit = as_float(magnitude) * ((1 << BITS) / TOP);
#endif
    units[THREAD] = unit;
    return 1.0f / unit;
}

uint4 eight_of(float4 a, float4 b) {
    half4 low = paired(a, b, 0), high = paired(a, b, 1);
    return make_uint4(packFloat2x16(low.xy), packFloat2x16(low.zw), packFloat2x16(high.xy), packFloat2x16(high.zw));
}

void stage_row(int first_step, int steps, float inverse) {
    int r = THREAD / PARTS;
    for (int eight = THREAD % PARTS; eight < 4 * steps; eight += PARTS) {
        int four = first_step * (STEP / 4) + 2 * eight;
        float4 a = gained(load_four(r, four), four) * inverse, b = gained(load_four(r, four + 1), four + 1) * inverse;
        // The first term has the top 11 bits, which float16 holds as they are.
        float4 top_a = TERMS == 1 ? a : as_float4(as_uint4(a) & 0xffffe000u);
        float4 top_b = TERMS == 1 ? b : as_float4(as_uint4(b) & 0xffffe000u);
        slab[r * PITCH + eight] = eight_of(top_a, top_b);
        if (TERMS == 2) slab[(ROWS + r) * PITCH + eight] = eight_of(a - top_a, b - top_b);
    }
}

void stage_weights(int column, int step, int in_slab, float inverse) {
    uint4 chunk;
    uint scale;
    UNROLL for (int k = 0; k < STEP; k += 8) {
        if (k % CHUNK == 0) chunk = chunks[first_chunk(args.matrix, column) + (step * STEP_CHUNKS + k / CHUNK) * PANEL];
        uint4 eight = chunk;
#if BITS <= 8
        if (k == 0 || (k == 16 && REGULAR == 0))
            scale = words[first_scale(args.matrix, column) + ((step * STEP + k) >> args.matrix.block_shift) * PANEL];
        half2 zero = zero_pair(scale), size = splat_half2(as_float(scale) * inverse);
        UNROLL for (int j = 0; j < 4; j++) eight[j] = packFloat2x16(code_pair(chunk, k % CHUNK / 2 + j, zero) * size);
#endif
        weights[THREAD * PITCH + 4 * in_slab + k / 8] = eight;
    }
}

void multiply(inout Sums sums[SUMS], int eight) {
    Weights right[ACROSS];
    UNROLL for (int j = 0; j < ACROSS; j++)
        coopMatLoad(right[j], weights, (FIRST_OUTPUT + j * SIDE) * PITCH + eight, PITCH,
                    gl_CooperativeMatrixLayoutColumnMajor);
    UNROLL for (int i = 0; i < TERMS * DOWN; i++) {
        Rows left;
        coopMatLoad(left, slab, i * SIDE * PITCH + eight, PITCH, gl_CooperativeMatrixLayoutRowMajor);
        int first = i % DOWN * ACROSS;
        UNROLL for (int j = 0; j < ACROSS; j++) sums[first + j] = coopMatMulAdd(left, right[j], sums[first + j]);
    }
}

// `totals` has SIDE of the group's rows.
void finish_rows(int first_row) {
    int pair = THREAD % (THREADS / 2), column = column_of(pair);
    ROLLED for (int r = THREAD / (THREADS / 2); r < SIDE; r += 2) {
        float factor = factors[first_row + r];
        finish(first_row + r, GROUP(0) * (THREADS / 2) + pair, totals[r * THREADS + column] * units[column] * factor,
               totals[r * THREADS + column + PANEL] * units[column + PANEL] * factor);
    }
}

KERNEL {
    int column = min(GROUP(0) * THREADS + THREAD, 2 * args.pairs - 1);
    float row_inverse = measure_rows(), weight_inverse = measure_weights(column);

    Sums sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = Sums(0.0f);
    for (int first = 0; first < steps_of(args.matrix); first += SLAB) {
        int count = min(SLAB, steps_of(args.matrix) - first);
        for (int step = 0; step < count; step++) stage_weights(column, first + step, step, weight_inverse);
        stage_row(first, count, row_inverse);
        SYNC();
        ROLLED for (int eight = 0; eight < 4 * count; eight += SIDE / 8) multiply(sums, eight);
        SYNC();
    }

    // The sums move up, because an array that is indexed in a loop cannot stay in registers.
    ROLLED for (int i = 0; i < DOWN; i++) {
        UNROLL for (int j = 0; j < ACROSS; j++)
            coopMatStore(sums[j], totals, FIRST_OUTPUT + j * SIDE, THREADS, gl_CooperativeMatrixLayoutRowMajor);
        UNROLL for (int j = ACROSS; j < SUMS; j++) sums[j - ACROSS] = sums[j];
        SYNC();
        finish_rows(i * SIDE);
        SYNC();
    }
}
