// From a dot product of query and key to a logit. Include it after DECLARE, in a kernel that reads `plan`.

#include "tanh.h"

// What the bias needs to know of a row: its position, its row of the mask, and its ALiBi slope's bits.
INLINE int4 describe_row(BOUND Block block, int r) {
    int query = query_of(args, block, r), head = head_of(args, block, r);
    int mask_at = block.mask_at + head * block.mask_head + query * block.mask_query;
    return make_int4(block.position + query, mask_at, args.alibi_at != 0 ? plan[args.alibi_at + head] : 0, 0);
}

INLINE float bias_of(BOUND int4 row, int key) {
    int ahead = key - row.x;
    if (args.window != 0 && (ahead > 0 || ahead <= -args.window)) return HIDDEN;
    float bias = as_float(row.z) * convert_float(ahead);
    float mask = args.masked != 0 ? logit_from_bits(plan[row.y + key]) : 0.0f;
    return mask == HIDDEN ? HIDDEN : visible(bias + mask);
}

INLINE float logit_of(BOUND float score, float bias) {
    if (bias == HIDDEN) return HIDDEN;
    return visible((args.softcap != 0.0f ? args.softcap * exact_tanh(score / args.softcap) : score) + bias);
}
