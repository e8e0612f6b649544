// Spell out all that is added to the scores (causality, window, ALiBi and mask) in their own layout.

#include "staged.h"

#define BUFFERS(reads, writes) reads(0, int, plan) writes(1, float4, scores)
#define LOCALS(array)
DECLARE

#include "bias.h"

KERNEL {
    Block block = BLOCK_AT(plan, TASK_AT);
    int4 rows[4];
    for (int r = 0; r < 4; r++) rows[r] = describe_row(PASS block, r);
    for (int key = first_key(args, block) + THREAD; key < end_key(args, block); key += THREADS) {
        bool here = START_OF(block, key) >= 0;
        float bias[4];
        for (int r = 0; r < 4; r++) bias[r] = here ? bias_of(PASS rows[r], key) : HIDDEN;
        scores[score_index(args, block, key)] = FLOATS_AT(bias, 0);
    }
}
