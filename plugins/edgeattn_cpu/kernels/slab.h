// Finding things in a slab. cpu.h draws it.

INLINE int64_t page_of(const cpu_slab *shape, int64_t token) {
    return token >> __builtin_ctzll(shape->page_size);
}

INLINE char *slab_of(const task *t, int64_t token) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    const int32_t page = sequence->pages[page_of(&pool->slab, token - sequence->start)];
    return pool->pages[page] + (t->binding->layer * pool->kv_heads + t->kv_head) * pool->slab.bytes;
}

typedef struct {
    float *key_scales, *key_weights, *value_scales, *key_offset;
} slab_floats;

INLINE slab_floats floats_of(char *slab, const cpu_slab *shape) {
    float *first = (float *)(slab + shape->floats_at);
    const int64_t tokens = shape->page_size;
    return (slab_floats){first, first + tokens, first + 2 * tokens, first + 3 * tokens};
}
