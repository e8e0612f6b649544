// The caller's own pages: finding and widening their tokens, and converting a block of them to float32 slabs.

typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

// Both fp8 types are read as float16, of which e5m2 is the top byte, and e4m3 nearly so.
INLINE floats widen(element_type type, const char *from) {
    if (type == FLOAT32) return load_bytes(from);
    if (type == FLOAT16) return load_halves(from);
    if (type == BFLOAT16) return load_bfloats(from);
    shorts x = {0};
    bytes narrow;
    memcpy(&narrow, from, sizeof narrow);
    UNROLLED_FOR (int i = 0; i < LANES; i++) x[i] = narrow[i];
    x <<= 8;
    if (type == FLOAT8_E5M2) return load_halves(&x);
    const shorts magnitude = x & 0x7f00;
    x = (x & 0x8000) | magnitude >> 1 | (shorts)(magnitude == 0x7f00); // all ones is NaN, in both types
    return load_halves(&x) * 256;
}

// Walks one sequence's tokens, with no division per token. It stands at the task's first kv head.
typedef struct {
    const cpu_foreign *pages;
    const char *head;
    const int32_t *page;
    int64_t slot;
} cursor;

INLINE cursor cursor_at(const task *t, const cpu_foreign *pages, int64_t token) {
    const int32_t *table = pages->table + t->sequence * pages->table_width;
    const char *head = pages->data + t->kv_head * pages->head;
    return (cursor){pages, head, table + token / pages->page_size, token % pages->page_size};
}

INLINE const char *token_at(const cursor *c) {
    return c->head + *c->page * c->pages->page + c->slot * c->pages->slot;
}

INLINE void advance(cursor *c) {
    if (++c->slot == c->pages->page_size) c->slot = 0, c->page++;
}

// From the task's first kv head on.
INLINE const float *descales_of(const task *t, const cpu_foreign *pages) {
    return pages->descale + t->sequence * t->binding->pool->kv_heads + t->kv_head;
}

// The hardware cannot guess the next page.
INLINE void prefetch_token(element_type type, const char *token, int64_t dim) {
    for (int64_t i = 0; i < dim * element_bytes(type); i += 64) prefetch(token, i);
}

// One token's channels, times `descale`, with panel i of them at to + i * stride.
INLINE void widen_row(element_type type, float *to, int64_t stride, const char *from, int64_t channel_stride,
                      int64_t dim, float descale) {
    const int64_t size = element_bytes(type);
    char gathered[MAX_DIM * sizeof(float)];
    if (channel_stride != size || dim % PANEL) {
        for (int64_t i = 0; i < dim; i++) memcpy(gathered + i * size, from + i * channel_stride, size);
        memset(gathered + dim * size, 0, (padded(dim) - dim) * size);
        from = gathered;
    }
    for (int64_t i = 0; i < dim; i += PANEL, to += stride)
        UNROLLED_FOR (int j = 0; j < PANEL; j += LANES)
            store(to + j, widen(type, from + (i + j) * size) * descale);
}

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

#if defined __clang__ || __GNUC__ >= 12
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// Four rows of `dim` floats become four columns of a panel.
INLINE void transpose_four(float *columns, const float *rows, int64_t dim) {
    for (int64_t i = 0; i < dim; i += 4, columns += 4 * PANEL) {
        const quad a = *(const quad *)(rows + i), b = *(const quad *)(rows + dim + i);
        const quad c = *(const quad *)(rows + 2 * dim + i), d = *(const quad *)(rows + 3 * dim + i);
        const quad ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
        const quad cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
        *(quad *)columns = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
        *(quad *)(columns + PANEL) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
        *(quad *)(columns + 2 * PANEL) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
        *(quad *)(columns + 3 * PANEL) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
    }
}

// Tokens `keys`, which share a slab, into its keys or its values. Slots outside them are left as zeros in
// the keys' panels, and untouched in the values.
INLINE void convert_as(element_type type, const task *t, bool values, char *slab, range keys) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_foreign *pages = values ? &pool->foreign_values : &pool->foreign_keys;
    const int64_t dim = values ? pool->value_dim : pool->head_dim, width = padded(dim);
    const float descale = *descales_of(t, pages);
    cursor now = cursor_at(t, pages, keys.first);
    cursor soon = cursor_at(t, pages, min64(keys.first + PANEL, t->end_key));
    float rows[4 * MAX_DIM];

    const range slots = values ? keys : (range){keys.first & -PANEL, padded(keys.end)};
    for (int64_t token = slots.first; token < slots.end; token++) {
        const int64_t slot = token & (MAX_PAGE - 1);
        float *row = values ? (float *)(slab + pool->slab.values_at) + slot * PANEL : rows + slot % 4 * width;
        if (token < keys.first || token >= keys.end) {
            memset(row, 0, width * sizeof(float));
        } else {
            if (token + PANEL < t->end_key) prefetch_token(type, token_at(&soon), dim), advance(&soon);
            widen_row(type, row, values ? MAX_PAGE * PANEL : PANEL, token_at(&now), pages->channel, dim,
                      descale);
            advance(&now);
        }
        if (!values && slot % 4 == 3)
            transpose_four((float *)slab + (slot & -PANEL) * width + slot % PANEL - 3, rows, width);
    }
}

#define WITH_FOREIGN_TYPE(function, pages, ...)                                                              \
    switch ((pages).type) {                                                                                  \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break;                                                     \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break;                                                     \
    case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break;                                                   \
    case FLOAT8_E4M3: function(FLOAT8_E4M3, __VA_ARGS__); break;                                             \
    default: function(FLOAT8_E5M2, __VA_ARGS__);                                                             \
    }

static void convert(const task *t, char *slab, range keys) {
    WITH_FOREIGN_TYPE(convert_as, t->binding->pool->foreign_keys, t, false, slab, keys)
    WITH_FOREIGN_TYPE(convert_as, t->binding->pool->foreign_values, t, true, slab, keys)
}
