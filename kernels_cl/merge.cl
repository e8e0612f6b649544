// Finish some rows: weigh their splits' partial results by log-sum-exp, with the sink as one more.
// The grid is (quarters of a block, blocks, kv heads), and `result` is (tokens, heads, value_dim).

#include "attention.h"

#define MOST_PARTIALS 256  // rows in a quarter, times splits

#define BUFFERS(reads, writes) reads(0, int, plan) reads(1, float, partials) writes(2, float, result)
#define LOCALS(array) \
    array(int, words, BLOCK_WORDS) array(float, peaks, MOST_PARTIALS) array(float, totals, MOST_PARTIALS)
DECLARE

// The row's peaks and totals start at `at`.
INLINE void merge_row(BOUND Block block, int r, int at) {
    int splits = splits_of(block);
    int head = head_of(args, block, r), token = block.first_query + query_of(args, block, r);
    float sink = args.sinks_at != 0 ? logit_from_bits(plan[args.sinks_at + head]) : HIDDEN;
    float peak = fmax(sink, LOWEST);
    for (int split = 0; split < splits; split++) peak = fmax(peak, peaks[at + split]);
    for (int channel = THREAD; channel < args.value_dim; channel += THREADS) {
        float sum = 0.0f, total = weight_of(sink, peak);
        for (int split = 0; split < splits; split++) {
            float weight = weight_of(peaks[at + split], peak);
            sum += weight * partials[partial_index(args, block, split, r) + channel];
            total += weight * totals[at + split];
        }
        result[args.result_at + (token * args.heads + head) * args.value_dim + channel] =
            total == 0.0f ? 0.0f : sum / total / args.output_scale;
    }
}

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
    for (int r = 0; r < rows; r++) merge_row(PASS block, first + r, r * splits);
}
