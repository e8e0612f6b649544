// Finish some rows: weigh their splits' partial results by log-sum-exp, with the sink as one more.
// The grid is (quarters of a block, blocks, kv heads), and `result` is (tokens, heads, value_dim).
//
// A thread takes a channel. For an int4 cache, a build with ROTATES also rotates the rows back: four at a time,
// in local memory, and there a thread takes a quad.

#include "attention.h"

CONSTANT(2, QUADS)  // room for a row, with ROTATES

#define MOST_PARTIALS 256  // rows in a quarter, times splits

#define BUFFERS(reads, writes) reads(0, int, plan) reads(1, float, partials) writes(2, float, result)
#define LOCALS(array)                                                                                  \
    array(int, words, BLOCK_WORDS) array(float, peaks, MOST_PARTIALS) array(float, totals, MOST_PARTIALS) \
    array(float4, vectors, 4 * QUADS)
DECLARE

INLINE int result_index(Args args, Block block, int r) {
    int token = block.first_query + query_of(args, block, r);
    return args.result_at + (token * args.heads + head_of(args, block, r)) * args.value_dim;
}

#ifdef ROTATES
#include "hadamard.h"
#define LANES (THREADS / 4)
#define MEMBER over(THREAD, LANES)
#define LANE modulo(THREAD, LANES)
#define EACH_OWN(channel) for (int channel = 4 * LANE; channel < args.value_dim; channel += 4 * LANES)
#define Sum float4
#define ZERO splat4(0.0f)
#define SUM_AT(at) FLOATS_AT(partials, at)
#define MERGED(block, r, channel) vectors[MEMBER * QUADS + ((channel) >> 2)]
#else
#define EACH_OWN(channel) for (int channel = THREAD; channel < args.value_dim; channel += THREADS)
#define Sum float
#define ZERO 0.0f
#define SUM_AT(at) partials[at]
#define MERGED(block, r, channel) result[result_index(args, block, r) + (channel)]
#endif

// The row's peaks and totals start at `at`.
INLINE void merge_row(BOUND Block block, int r, int at) {
    int splits = splits_of(block);
    float sink = args.sinks_at != 0 ? logit_from_bits(plan[args.sinks_at + head_of(args, block, r)]) : HIDDEN;
    float peak = fmax(sink, LOWEST);
    for (int split = 0; split < splits; split++) peak = fmax(peak, peaks[at + split]);
    EACH_OWN(channel) {
        Sum sum = ZERO;
        float total = weight_of(sink, peak);
        for (int split = 0; split < splits; split++) {
            float weight = weight_of(peaks[at + split], peak);
            int partial = partial_index(args, block, split, r) + channel;
            sum += weight * SUM_AT(partial);
            total += weight * totals[at + split];
        }
        MERGED(block, r, channel) = total == 0.0f ? ZERO : sum / total / args.output_scale;
    }
}

#ifdef ROTATES
// Every thread of a group calls this, for its barriers. Only those with `mine` have a row.
INLINE void rotate_back(BOUND Block block, int r, bool mine) {
    hadamard(PASS MEMBER * QUADS, args.value_dim, mine, LANE, LANES);
    for (int d = LANE; mine && d < VALUE_QUADS; d += LANES) {
        float4 x = vectors[MEMBER * QUADS + d] * signs_of(d);
        for (int i = 0; i < min(4, args.value_dim - 4 * d); i++)
            result[result_index(args, block, r) + 4 * d + i] = element(x, i);
    }
}
#endif

KERNEL {
    if (THREAD < BLOCK_WORDS) words[THREAD] = plan[TASK_AT + THREAD];
    SYNC();
    Block block = BLOCK_AT(words, 0);
    int quarter = (args.block_rows + 3) / 4, first = GROUP(0) * quarter;
    int rows = min(quarter, block.rows - first), splits = splits_of(block);
    for (int i = THREAD; i < rows * splits; i += THREADS) {
        int at = partial_index(args, block, i % splits, first + i / splits);
        peaks[i] = partials[at + PEAK];
        totals[i] = partials[at + TOTAL];
    }
    SYNC();
#ifdef ROTATES
    for (int done = 0; done < quarter; done += 4) {
        int r = done + MEMBER;
        if (r < rows) merge_row(PASS block, first + r, r * splits);
        rotate_back(PASS block, first + r, r < rows);
    }
#else
    for (int r = 0; r < rows; r++) merge_row(PASS block, first + r, r * splits);
#endif
}
