// Turn biases into logits. A thread takes one key, for four rows.

#include "staged.h"

#define BUFFERS(reads, writes) \
    reads(0, int, plan) reads(1, float4, queries) reads(2, Quad, pages) writes(3, float4, scores)
#define LOCALS(array)
DECLARE

#include "bias.h"

KERNEL {
    Block block = BLOCK_AT(plan, TASK_AT);
    int rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = block.first_query * GROUP_SIZE + row_of(block, r);
    for (int key = first_key(args, block) + THREAD; key < end_key(args, block); key += THREADS) {
        float4 bias = scores[score_index(args, block, key)];
        if (all_equal(bias, HIDDEN)) continue;
        int start = START_OF(block, key), at = start + key % PAGE;
#if KV_BITS <= 8
        float scale = SCALE_AT(at + KEY_SCALES), weight = FLOAT_AT(at + KEY_WEIGHTS);
#endif
        float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        for (int d = 0; d < DIM_QUADS; d++) {
            float4 k = widen(QUAD_AT(at + d * PAGE));
#if KV_BITS <= 8
            k = k * scale + weight * OFFSET_QUAD(start, d);
#endif
            UNROLL for (int r = 0; r < 4; r++)
                sums[r] = add_dot(sums[r], queries[query_index(args, d, rows[r])], k);
        }
        scores[score_index(args, block, key)] =
            make_float4(logit_of(PASS sums[0], bias.x), logit_of(PASS sums[1], bias.y),
                        logit_of(PASS sums[2], bias.z), logit_of(PASS sums[3], bias.w));
    }
}
