// The caller's own pages, converted to float32 slabs one block at a time.

typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

INLINE int64_t foreign_bytes(element_type type) { return type == FLOAT32 ? 4 : type >= FLOAT8_E4M3 ? 1 : 2; }

// Both fp8 types are read as float16, of which e5m2 is the top byte, and e4m3 nearly so.
INLINE floats widen(element_type type, const char *from) {
    if (type == FLOAT32) return load_bytes(from);
    if (type == FLOAT16) return load_halves(from);
    shorts x;
    if (type == BFLOAT16) {
        memcpy(&x, from, sizeof x);
        return (floats)(__builtin_convertvector(x, bits) << 16);
    }
    bytes narrow;
    memcpy(&narrow, from, sizeof narrow);
    x = __builtin_convertvector(narrow, shorts) << 8;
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

INLINE const char *token_at(const cursor *c, int64_t head) {
    return c->head + *c->page * c->pages->page + c->slot * c->pages->slot + head * c->pages->head;
}

INLINE void advance(cursor *c) {
    if (++c->slot == c->pages->page_size) c->slot = 0, c->page++;
}

// One token's channels, times `descale`, with panel i of them at to + i * stride.
INLINE void widen_row(element_type type, float *to, int64_t stride, const char *from, int64_t channel_stride,
                      int64_t dim, float descale) {
    const int64_t size = foreign_bytes(type);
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
INLINE void convert_as(element_type type, const task *t, int64_t head, bool values, char *slab, range keys) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_foreign *pages = values ? &pool->foreign_values : &pool->foreign_keys;
    const int64_t dim = values ? pool->value_dim : pool->head_dim, width = padded(dim);
    const float descale = pages->descale[t->sequence * pool->kv_heads + t->kv_head + head];
    // The hardware cannot guess the next page. So each head prefetches its share of the tokens that all heads
    // read next, in the order in which those lie in memory.
    const int64_t share = head * (keys.end - keys.first);
    int64_t later = keys.first + PANEL + share / t->kv_heads, later_head = share % t->kv_heads;
    cursor now = cursor_at(t, pages, keys.first), soon = cursor_at(t, pages, min64(later, t->end_key));
    float rows[4 * MAX_DIM];

    const range slots = values ? keys : (range){keys.first & -PANEL, padded(keys.end)};
    for (int64_t token = slots.first; token < slots.end; token++) {
        const int64_t slot = token & (MAX_PAGE - 1);
        float *row = values ? (float *)(slab + pool->slab.values_at) + slot * PANEL : rows + slot % 4 * width;
        if (token < keys.first || token >= keys.end) {
            memset(row, 0, width * sizeof(float));
        } else {
            if (later < t->end_key) {
                const char *wanted = token_at(&soon, later_head);
                for (int64_t i = 0; i < dim * foreign_bytes(type); i += 64)
                    __builtin_prefetch(wanted + i, 0, 2); // all heads' share outgrows L1
                if (++later_head == t->kv_heads) later_head = 0, later++, advance(&soon);
            }
            widen_row(type, row, values ? MAX_PAGE * PANEL : PANEL, token_at(&now, head), pages->channel, dim,
                      descale);
            advance(&now);
        }
        if (!values && slot % 4 == 3)
            transpose_four((float *)slab + (slot & -PANEL) * width + slot % PANEL - 3, rows, width);
    }
}

static void convert(const task *t, int64_t head, bool values, char *slab, range keys) {
    const cpu_pool *pool = t->binding->pool;
    switch (values ? pool->foreign_values.type : pool->foreign_keys.type) {
    case FLOAT32: convert_as(FLOAT32, t, head, values, slab, keys); break;
    case FLOAT16: convert_as(FLOAT16, t, head, values, slab, keys); break;
    case BFLOAT16: convert_as(BFLOAT16, t, head, values, slab, keys); break;
    case FLOAT8_E4M3: convert_as(FLOAT8_E4M3, t, head, values, slab, keys); break;
    default: convert_as(FLOAT8_E5M2, t, head, values, slab, keys);
    }
}
