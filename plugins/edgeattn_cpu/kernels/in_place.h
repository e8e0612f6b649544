// The two matmuls of a decode over the caller's pages, read where they lie.
//
// So few rows would not repay a transposition. Instead each matmul passes once over the block in the order
// of memory: four tokens at a time, through all the task's kv heads, with two rows sharing each load.

enum { FOUR = 4, PREFETCH_BYTES = 8192 };

// One kv head of four tokens.
typedef struct {
    const char *tokens[FOUR];
    int64_t to_next_head[FOUR];
} four_tokens;

// The four from `first` on. One outside `keys` may not be read, so zeros stand in for it.
INLINE four_tokens take_four(cursor *c, int64_t first, range keys) {
    static const float zeros[MAX_DIM];
    four_tokens four;
    UNROLLED_FOR (int j = 0; j < FOUR; j++) {
        const bool inside = first + j >= keys.first && first + j < keys.end;
        four.tokens[j] = inside ? token_at(c) : (const char *)zeros;
        four.to_next_head[j] = inside ? c->pages->head : 0;
        if (inside) advance(c);
    }
    return four;
}

INLINE void next_head(four_tokens *four) {
    UNROLLED_FOR (int j = 0; j < FOUR; j++) four->tokens[j] += four->to_next_head[j];
}

INLINE void score_four(element_type type, int rows, const four_tokens *k, int64_t dim, float descale,
                       const float *queries, float *scores) {
    floats sums[2][FOUR] = {0};
    for (int64_t c = 0; c < dim; c += LANES)
        UNROLLED_FOR (int j = 0; j < FOUR; j++) {
            const floats key = widen(type, k->tokens[j] + c * element_bytes(type));
            UNROLLED_FOR (int i = 0; i < rows; i++) sums[i][j] += load(queries + i * dim + c) * key;
        }
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        const floats four = sums_of_lanes(sums[i]) * descale;
        memcpy(scores + i * BLOCK_KEYS, &four, FOUR * sizeof(float));
    }
}

INLINE void weigh_four(element_type type, int rows, const four_tokens *v, int64_t dim, float *sums,
                       const float *weights) {
    floats weight[2][FOUR];
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int j = 0; j < FOUR; j++) weight[i][j] = splat(weights[i * BLOCK_KEYS + j]);
    for (int64_t c = 0; c < dim; c += LANES) {
        floats values[FOUR];
        UNROLLED_FOR (int j = 0; j < FOUR; j++)
            values[j] = widen(type, v->tokens[j] + c * element_bytes(type));
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            floats sum = load(sums + i * dim + c);
            UNROLLED_FOR (int j = 0; j < FOUR; j++) sum += weight[i][j] * values[j];
            store(sums + i * dim + c, sum);
        }
    }
}

// Writes the scores of `keys`, or adds their weighted values to `block_sums`. Scores count from key `origin`.
INLINE void multiply_in_place(element_type type, const task *t, bool values, workspace w, int64_t origin,
                              range keys) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_foreign *pages = values ? &pool->foreign_values : &pool->foreign_keys;
    const int64_t dim = values ? pool->value_dim : pool->head_dim;
    const int64_t lead = round_up(ceil_div(PREFETCH_BYTES, t->kv_heads * dim * element_bytes(type)), FOUR);
    const range later = {min64(keys.first + lead, t->end_key), t->end_key};
    cursor now = cursor_at(t, pages, keys.first), soon = cursor_at(t, pages, later.first);
    const int64_t share = ceil_div(FOUR, ceil_div(t->rows, 2)); // of the prefetching, for each two rows
    const float *descales = descales_of(t, pages);

    for (int64_t first = keys.first & -FOUR; first < keys.end; first += FOUR) {
        four_tokens four = take_four(&now, first, keys), wanted = take_four(&soon, first + lead, later);
        for (int64_t head = 0; head < t->kv_heads; head++, next_head(&four), next_head(&wanted)) {
            for (int64_t row = head * t->rows, end = row + t->rows, asked = 0; row < end; row += 2) {
                for (const int64_t due = min64(asked + share, FOUR); asked < due; asked++)
                    prefetch_token(type, wanted.tokens[asked], dim);
                float *scores = w.scores + row * BLOCK_KEYS + (first - origin);
                if (values && row + 1 < end)
                    weigh_four(type, 2, &four, dim, w.block_sums + row * dim, scores);
                else if (values)
                    weigh_four(type, 1, &four, dim, w.block_sums + row * dim, scores);
                else if (row + 1 < end)
                    score_four(type, 2, &four, dim, descales[head], w.queries + row * dim, scores);
                else
                    score_four(type, 1, &four, dim, descales[head], w.queries + row * dim, scores);
            }
        }
    }
}

static __attribute__((noinline)) void keys_in_place(const task *t, workspace w, int64_t origin, range keys) {
    WITH_FOREIGN_TYPE(multiply_in_place, t->binding->pool->foreign_keys, t, false, w, origin, keys)
}

// A block is summed on its own first. Rounding would add up, were each token added to a long context's sums.
static __attribute__((noinline)) void values_in_place(const task *t, workspace w, int64_t origin,
                                                      range keys) {
    const cpu_pool *pool = t->binding->pool;
    const int64_t each = t->rows * pool->value_dim;
    memset(w.block_sums, 0, t->kv_heads * each * sizeof(float));
    WITH_FOREIGN_TYPE(multiply_in_place, pool->foreign_values, t, true, w, origin, keys)
    for (int64_t head = 0; head < t->kv_heads; head++) {
        const float descale = descales_of(t, &pool->foreign_values)[head];
        for (int64_t i = head * each; i < (head + 1) * each; i += LANES)
            store(w.result.sums + i, load(w.result.sums + i) + descale * load(w.block_sums + i));
    }
}
