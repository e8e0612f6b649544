// Turn logits into weights, relative to the largest logit so far. Leaves each row's peak and total in its
// partial result, with the decay that qkv.cl owes to the values summed before.

#include "staged.h"

#define BUFFERS(reads, writes) reads(0, int, plan) writes(1, float4, scores) writes(2, float, partials)
#define LOCALS(array) array(float4, peaks, THREADS) array(float4, totals, THREADS)
DECLARE

KERNEL {
    Block block = BLOCK_AT(plan, TASK_AT);
    int live_rows = SPLIT < splits_of(block) ? block.rows : 0;
    int resumed_rows = args.resume != 0 ? live_rows : 0;
    int first = first_key(args, block) + THREAD, end = end_key(args, block);

    float earlier[4];
    UNROLL for (int r = 0; r < 4; r++)
        earlier[r] = r < resumed_rows ? partials[partial_index(args, block, SPLIT, r) + PEAK] : LOWEST;
    float4 before = FLOATS_AT(earlier, 0), peak = before;
    for (int key = first; key < end; key += THREADS) peak = fmax(peak, scores[score_index(args, block, key)]);
    peaks[THREAD] = peak;
    SYNC_ALL();

    for (int i = 0; live_rows > 0 && i < THREADS; i++) peak = fmax(peak, peaks[i]);
    float4 total = splat4(0.0f);
    for (int key = first; key < end; key += THREADS) {
        float4 weights = weights_of(scores[score_index(args, block, key)], peak);
        scores[score_index(args, block, key)] = weights;
        total += weights;
    }
    totals[THREAD] = total;
    SYNC();

    if (THREAD < live_rows) {
        int at = partial_index(args, block, SPLIT, THREAD);
        float decay = weight_of(element(before, THREAD), element(peak, THREAD));
        float sum = THREAD < resumed_rows ? partials[at + TOTAL] * decay : 0.0f;
        for (int i = 0; i < THREADS; i++) sum += element(totals[i], THREAD);
        partials[at + PEAK] = element(peak, THREAD);
        partials[at + TOTAL] = sum;
        partials[at + DECAY] = decay;
    }
}
