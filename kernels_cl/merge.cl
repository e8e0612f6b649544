// Finish a row: weigh its splits' partial results by log-sum-exp, with the sink as one more.
// The grid is (blocks, kv heads, rows), and `result` is (tokens, heads, value_dim).

#include "attention.h"

#define MAX_SPLITS 64

#define BUFFERS(reads, writes) reads(0, int, plan) reads(1, float, partials) writes(2, float, result)
#define LOCALS(array) \
    array(int, words, BLOCK_WORDS) array(float, peaks, MAX_SPLITS) array(float, totals, MAX_SPLITS)
DECLARE

KERNEL {
    if (THREAD < BLOCK_WORDS) words[THREAD] = plan[TASK_AT + THREAD];
    SYNC();
    Block block = BLOCK_AT(words, 0);
    int r = GROUP(2), splits = r < block.rows ? splits_of(block) : 0;
    for (int split = THREAD; split < splits; split += THREADS) {
        peaks[split] = partials[partial_index(args, block, split, r) + PEAK];
        totals[split] = partials[partial_index(args, block, split, r) + TOTAL];
    }
    SYNC();

    int head = head_of(args, block, r), token = block.first_query + query_of(args, block, r);
    float sink = args.sinks_at != 0 ? as_float(plan[args.sinks_at + head]) : HIDDEN;
    float peak = fmax(sink, LOWEST);
    for (int split = 0; split < splits; split++) peak = fmax(peak, peaks[split]);
    for (int channel = THREAD; r < block.rows && channel < args.value_dim; channel += THREADS) {
        float sum = 0.0f, total = exp(sink - peak);
        for (int split = 0; split < splits; split++) {
            float weight = exp(peaks[split] - peak);
            sum += weight * partials[partial_index(args, block, split, r) + channel];
            total += weight * totals[split];
        }
        result[(token * args.heads + head) * args.value_dim + channel] =
            total == 0.0f ? 0.0f : sum / total / args.output_scale;
    }
}
