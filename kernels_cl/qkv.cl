// Add the weighted values to the partial results. A thread takes one channel, for four rows.

#include "staged.h"

#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float4, scores) reads(2, Quad, pages) writes(3, float, partials)
#define LOCALS(array)
DECLARE

KERNEL {
    Block block = BLOCK_AT(plan, TASK_AT);
    if (SPLIT >= splits_of(block)) return;
    int end = end_key(args, block);
    for (int channel = THREAD; channel < args.value_dim; channel += THREADS) {
        float4 sum = splat4(0.0f);
        for (int key = first_key(args, block); key < end; key += 4) {
            int start = START_OF(block, key), slot = key % PAGE;
            if (start < 0) continue;
            float4 v = widen(QUAD_AT(VALUES_OF(start, slot) + channel));
#if KV_BITS <= 8
            v *= FOUR_FLOATS_AT(start + VALUE_SCALES + slot) * SCALE_UNIT;
#endif
            float values[4] = {v.x, v.y, v.z, v.w};
            UNROLL for (int i = 0; i < 4; i++) {
                float4 weights = key + i < end ? scores[score_index(args, block, key + i)] : splat4(0.0f);
                if (!all_equal(weights, 0.0f)) sum += weights * values[i];
            }
        }
        float sums[4] = {sum.x, sum.y, sum.z, sum.w};
        for (int r = 0; r < block.rows; r++) {
            int at = partial_index(args, block, SPLIT, r);
            if (args.resume != 0) sums[r] += partials[at + channel] * partials[at + DECAY];
            partials[at + channel] = sums[r];
        }
    }
}
