// New tokens into their slab: RoPE, smoothing, rotation, quantization and the transpose, in one pass.

// The factors that divide this task's keys and multiply its queries, or NULL.
INLINE const float *smoothing_of(const task *t) {
    const cpu_binding *b = t->binding;
    if (!b->smoothing) return NULL;
    return b->smoothing + t->sequence * b->smoothing_sequence + b->layer * b->smoothing_layer +
           t->kv_head * b->pool->head_dim;
}

// Whether the mask hides this key from all the kv head's queries. Under causality only the key's own query is
// asked, since which later ones share its step depends on how the prompt was sliced.
static bool is_padding(const task *t, int64_t key) {
    const ea_mask *mask = &t->call->mask;
    const cpu_sequence *sequence = &t->binding->pool->sequences[t->sequence];
    if (!mask->data || !sequence->queries) return false;
    const int64_t group = group_of(t->binding), own = key - (sequence->length - sequence->queries);
    range asked = {0, mask->query ? sequence->queries : 1};
    if (t->binding->causal && own >= 0) asked = (range){own, own + 1};
    for (int64_t query = asked.end - 1; query >= asked.first; query--)
        for (int64_t head = 0; head < (mask->head ? group : 1); head++)
            if (allows_any(mask, mask_row(t, query, t->kv_head * group + head), key, 1, -1e3f)) return false;
    return true;
}

// Whether a key of this squared norm may give an offset: nothing made from it overflows.
INLINE bool is_usable(float norm2) { return norm2 > 1e-30f && norm2 < 1e30f; }

// Subtracts the key's projection on the page's offset, and returns its weight. The first usable key becomes
// the offset; until then all weights are 0.
static float remove_offset(const task *t, int64_t token, int64_t slot, slab_floats page, float *key,
                           int64_t dim) {
    int64_t weightless = 0;
    while (weightless < slot && page.key_weights[weightless] == 0) weightless++;
    if (weightless == slot) {
        if (!is_usable(dot(key, key, dim)) || is_padding(t, token)) {
            memset(page.key_offset, 0, dim * sizeof(float));
            return 0;
        }
        memcpy(page.key_offset, key, dim * sizeof(float));
    }
    const float weight = dot(key, page.key_offset, dim) / dot(page.key_offset, page.key_offset, dim);
    if (!isfinite(weight)) return 0;
    add_to_row(key, -weight, page.key_offset, dim);
    return weight;
}

// A row in the cache's type. For int8, returns its scale.
INLINE float encode(element_type type, char *restrict to, const float *row, int64_t dim, int bias) {
    if (type == FLOAT32) memcpy(to, row, dim * sizeof(float));
    if (type == FLOAT16)
        for (int64_t i = 0; i < dim; i += LANES) store_halves(to + 2 * i, load(row + i));
    if (type != INT8) return 1;
    operand steps[MAX_DIM];
    const float scale = quantize(steps, row, dim, largest_in(row, dim), 127, false).step;
    for (int64_t i = 0; i < dim; i += PANEL)
        for (int j = 0; j < PANEL; j++) ((uint8_t *)to)[i + j] = (uint8_t)(steps[i + j] + bias);
    return scale;
}

// The DEPTH bytes of one column of an int8 panel. Every machine that we build for is little-endian.
#if DEPTH == 1
typedef uint8_t cell;
#elif DEPTH == 2
typedef uint16_t cell;
#elif DEPTH == 4
typedef uint32_t cell;
#else
typedef uint64_t cell;
#endif

INLINE void put_key(element_type type, char *restrict keys, const char *restrict key, int64_t slot,
                    int64_t dim) {
    const int64_t size = element_bytes(type), width = type == INT8 ? DEPTH : size;
    char *column = keys + (slot & -PANEL) * dim * size + slot % PANEL * width;
    for (int64_t i = 0; i < dim * size; i += PANEL)
        UNROLLED_FOR (int j = 0; j < PANEL; j += (int)width)
            memcpy(column + (i + j) * PANEL, key + i + j, width);
}

INLINE void put_value(element_type type, char *restrict values, const char *restrict value, int64_t slot,
                      int64_t dim, int64_t page_size) {
    const int64_t size = element_bytes(type);
    for (int64_t i = 0; i < dim; i += PANEL) {
        char *panel = values + i * page_size * size;
        if (type == INT8) {
            cell *cells = (cell *)panel + slot / DEPTH * PANEL;
            const int shift = (int)(slot % DEPTH * 8);
            const cell others = (cell) ~((cell)0xff << shift);
            for (int j = 0; j < PANEL; j++)
                cells[j] = (cell)((cells[j] & others) | (cell)(uint8_t)value[i + j] << shift);
        } else {
            memcpy(panel + slot * PANEL * size, value + i * size, PANEL * size);
        }
    }
}

INLINE void append_as(element_type type, const task *t, range tokens) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    const int64_t dim = padded(pool->head_dim), value_dim = padded(pool->value_dim);
    char *slab = slab_of(t, tokens.first);
    const slab_floats page = floats_of(slab, &pool->slab);
    const float *factors = smoothing_of(t);
    float row[MAX_DIM];
    char encoded[MAX_DIM * sizeof(float)];

    int64_t slot = tokens.first & (pool->slab.page_size - 1);
    for (int64_t token = tokens.first; token < tokens.end; token++, slot++) {
        const int64_t source = t->first_appended + token - (sequence->length - sequence->appended);

        load_turned_row(row, row_at(t->call->k, source, t->kv_head), pool->head_dim, &t->call->rotation,
                        source);
        if (factors)
            for (int64_t i = 0; i < pool->head_dim; i++) row[i] /= factors[i];
        if (pool->rotates) rotate(row, pool->head_dim, false);
        if (type == INT8) page.key_weights[slot] = remove_offset(t, token, slot, page, row, dim);
        const float key_scale = encode(type, encoded, row, dim, KEY_BIAS);
        put_key(type, slab, encoded, slot, dim);

        load_row(row, row_at(t->call->v, source, t->kv_head), pool->value_dim);
        if (pool->rotates) rotate(row, pool->value_dim, false);
        const float value_scale = encode(type, encoded, row, value_dim, VALUE_BIAS);
        put_value(type, slab + pool->slab.values_at, encoded, slot, value_dim, pool->slab.page_size);

        if (type == INT8) page.key_scales[slot] = key_scale, page.value_scales[slot] = value_scale;
    }
}

static __attribute__((noinline)) void append(const task *t, range tokens) {
    switch (t->binding->pool->slab.type) {
    case INT8: append_as(INT8, t, tokens); break;
    case FLOAT16: append_as(FLOAT16, t, tokens); break;
    default: append_as(FLOAT32, t, tokens);
    }
}
