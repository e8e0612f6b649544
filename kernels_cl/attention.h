// What the attention kernels share: their arguments, and the block of query rows.

#include "page.h"

// Mirrors edgeattn.gpu.plan.Args. A name in _at is an index into `qkv`, or into `plan`, where 0 means none.
STRUCT(Args) {
    int heads, kv_heads, head_dim, value_dim;
    float scale, softcap, output_scale;
    int window;  // 0 unless causal
    int masked, pairs, interleaved;
    int query_rows;  // of one kv head, over all sequences
    int q_at, k_at, v_at;
    int pitch;  // from a token to the next, or 0 if queries, keys and values each lie together
    int smoothing_at, layer;  // [layer][kv head][DIM_QUADS] words, of four floats' exponent bytes
    int result_at;
    int alibi_at, sinks_at, q_angles_at, k_angles_at, padding_at;
    int tasks_at, tasks, block_rows;
    int first_page, end_page;  // those that `pages` holds
    int skip, stride;          // this dispatch takes `stride` keys of each split, after the first `skip`
    int resume;                // from the partial results that an earlier dispatch left
};

#define GROUP_SIZE over(args.heads, args.kv_heads)

// Vulkan need not keep infinities, so no logit is one. A hidden key's is the lowest float, and a visible
// key's is at least the next. A user's -inf is recognised by its bits, before it becomes a float.
#define HIDDEN (-3.402823466e38f)
#define LOWEST (-3.402823264e38f)
#define MINUS_INFINITY_BITS (-0x800000)

INLINE float visible(float logit) { return logit < LOWEST ? LOWEST : logit; }
INLINE float logit_from_bits(int bits) { return bits == MINUS_INFINITY_BITS ? HIDDEN : visible(as_float(bits)); }

// exp(logit - peak), which is exactly 0 for HIDDEN. Peaks start at LOWEST.
INLINE float weight_of(float logit, float peak) { return logit - peak < -87.0f ? 0.0f : exp(logit - peak); }
INLINE float4 weights_of(float4 x, float4 peak) {
    return make_float4(weight_of(x.x, peak.x), weight_of(x.y, peak.y), weight_of(x.z, peak.z),
                       weight_of(x.w, peak.w));
}

// Where a page's head starts in `pages`, or -1 if another buffer holds the page.
INLINE int head_start(Args args, int page, int kv_head) {
    bool here = page >= args.first_page && page < args.end_page;
    return here ? ((page - args.first_page) * args.kv_heads + kv_head) * HEAD_QUADS : -1;
}

// The rows of a sequence and kv head go query by query, each with all heads of the group, so that those
// share every load. A block is some consecutive rows, and its keys are dealt out in splits.
// Mirrors edgeattn.gpu.plan.Block.
#define BLOCK_WORDS 12
STRUCT(Block) {
    int table_at;  // key k lies in page plan[table_at + k / PAGE]
    int first_row, rows;
    int first_query, position;  // of the sequence's row 0: its token in `qkv`, and where it stands
    int begin, end, span;       // the keys that some row may see, and those of one split
    int first_partial;
    int mask_at, mask_head, mask_query;
};

INLINE Block block_from(int4 a, int4 b, int4 c) {
    Block block = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, c.w};
    return block;
}
#define BLOCK_AT(array, at) block_from(INTS_AT(array, at), INTS_AT(array, (at) + 4), INTS_AT(array, (at) + 8))

// The grid is (splits, blocks, kv heads): idle splits lie evenly among the rest, and neighbours share keys.
#define TASK_AT (args.tasks_at + GROUP(1) * BLOCK_WORDS)
#define KV_HEAD GROUP(2)
#define SPLIT GROUP(0)

INLINE int splits_of(Block block) { return (block.end - block.begin + block.span - 1) / block.span; }
INLINE int first_key(Args args, Block block) { return block.begin + SPLIT * block.span + args.skip; }
INLINE int end_key(Args args, Block block) {
    int split_end = min(block.end, block.begin + (SPLIT + 1) * block.span);
    return min(split_end, first_key(args, block) + args.stride);
}

// A block that is not full repeats its last row.
INLINE int row_of(Block block, int r) { return block.first_row + min(r, block.rows - 1); }
INLINE int query_of(Args args, Block block, int r) { return over(row_of(block, r), GROUP_SIZE); }
INLINE int head_of(Args args, Block block, int r) {
    return KV_HEAD * GROUP_SIZE + modulo(row_of(block, r), GROUP_SIZE);
}

// `queries` is [kv_heads][DIM_QUADS + 1][query_rows], turned and scaled. The last quad has the row's peak.
INLINE int query_index(Args args, int d, int row) {
    return (KV_HEAD * (DIM_QUADS + 1) + d) * args.query_rows + row;
}
#define QUERY(block, r, d) queries[query_index(args, d, block.first_query * GROUP_SIZE + row_of(block, r))]

// What one split knows of one row: its weighted sum of values in whole quads, then a quad with these.
#define PEAK (4 * VALUE_QUADS)
#define TOTAL (PEAK + 1)
#define DECAY (PEAK + 2)
INLINE int partial_index(Args args, Block block, int split, int r) {
    return (block.first_partial + (split * args.kv_heads + KV_HEAD) * args.block_rows + r) * (PEAK + 4);
}
