// Finding things in a slab. cpu.h draws it.

INLINE int64_t page_of(const cpu_slab *shape, int64_t token) {
    return token >> __builtin_ctzll(shape->page_size);
}

// The token's entry in its sequence's table.
INLINE int32_t page_number(const task *t, int64_t token) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    return sequence->pages[page_of(&pool->slab, token - sequence->start)];
}

INLINE const cpu_slab *shape_of(const task *t, int64_t token) {
    const cpu_pool *pool = t->binding->pool;
    return pool->aged_pages && page_number(t, token) < 0 ? &pool->aged_slab : &pool->slab;
}

INLINE char *slab_of(const task *t, int64_t token) {
    const cpu_pool *pool = t->binding->pool;
    const int64_t page = page_number(t, token), slab = t->binding->layer * pool->kv_heads + t->kv_head;
    return page < 0 ? pool->aged_pages[~page] + slab * pool->aged_slab.bytes
                    : pool->pages[page] + slab * pool->slab.bytes;
}

typedef struct {
    float *key_scales, *key_weights, *value_scales, *key_offset;
} slab_floats;

INLINE slab_floats floats_of(char *slab, const cpu_slab *shape) {
    float *first = (float *)(slab + shape->floats_at);
    const int64_t tokens = shape->page_size;
    return (slab_floats){first, first + tokens, first + 2 * tokens, first + 3 * tokens};
}

// The same floats for the kernels that read both types of slab. `which` counts in their order above.
enum { KEY_SCALES, KEY_WEIGHTS, VALUE_SCALES, KEY_OFFSET };

INLINE const char *find_floats(element_type type, const char *slab, const cpu_slab *shape, int which) {
    return slab + shape->floats_at + which * shape->page_size * (type == INT4 ? 2 : 4);
}

INLINE floats load_floats(element_type type, const char *first, int64_t index) {
    return type == INT4 ? load_bfloats(first + 2 * index) : load((const float *)first + index);
}
