// The staged pipeline: rearrange_mask, qk, softmax and qkv, each a plain kernel, with the scores in a buffer.
// It asks next to nothing of a device or its compiler. A block has four rows, which are a float4's elements.

#include "attention.h"

// Each block, kv head and split has `stride` scores, in the order of the partial results.
INLINE int score_index(Args args, Block block, int key) {
    int slot = block.first_partial / 4 + SPLIT * args.kv_heads + KV_HEAD;
    return slot * args.stride + key - first_key(args, block);
}

#define START_OF(block, key) head_start(args, plan[block.table_at + (key) / PAGE], KV_HEAD)

INLINE bool all_equal(float4 x, float y) { return x.x == y && x.y == y && x.z == y && x.w == y; }
