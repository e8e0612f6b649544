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

// Walks one sequence's tokens in one kv head, with no division per token.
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

INLINE const char *next_token(cursor *c) {
    const char *token = c->head + *c->page * c->pages->page + c->slot * c->pages->slot;
    if (++c->slot == c->pages->page_size) c->slot = 0, c->page++;
    return token;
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
INLINE void convert_as(element_type type, const task *t, bool values, char *slab, range keys) {
    enum { AHEAD = 16 }; // tokens: the caller's lie too far apart for the hardware to prefetch
    const cpu_pool *pool = t->binding->pool;
    const cpu_foreign *pages = values ? &pool->foreign_values : &pool->foreign_keys;
    const int64_t dim = values ? pool->value_dim : pool->head_dim, width = padded(dim);
    const float descale = pages->descale[t->sequence * pool->kv_heads + t->kv_head];
    cursor now = cursor_at(t, pages, keys.first),
           soon = cursor_at(t, pages, min64(keys.first + AHEAD, t->end_key));
    float rows[4 * MAX_DIM];

    const range slots = values ? keys : (range){keys.first & -PANEL, padded(keys.end)};
    for (int64_t token = slots.first; token < slots.end; token++) {
        const int64_t slot = token & (MAX_PAGE - 1);
        float *row = values ? (float *)(slab + pool->slab.values_at) + slot * PANEL : rows + slot % 4 * width;
        if (token < keys.first || token >= keys.end) {
            memset(row, 0, width * sizeof(float));
        } else {
            if (token + AHEAD < t->end_key) {
                const char *later = next_token(&soon);
                for (int64_t i = 0; i < dim * foreign_bytes(type); i += 64) prefetch(later, i);
            }
            widen_row(type, row, values ? MAX_PAGE * PANEL : PANEL, next_token(&now), pages->channel, dim,
                      descale);
        }
        if (!values && slot % 4 == 3)
            transpose_four((float *)slab + (slot & -PANEL) * width + slot % PANEL - 3, rows, width);
    }
}

static void convert(const task *t, bool values, char *slab, range keys) {
    const cpu_pool *pool = t->binding->pool;
    switch (values ? pool->foreign_values.type : pool->foreign_keys.type) {
    case FLOAT32: convert_as(FLOAT32, t, values, slab, keys); break;
    case FLOAT16: convert_as(FLOAT16, t, values, slab, keys); break;
    case BFLOAT16: convert_as(BFLOAT16, t, values, slab, keys); break;
    case FLOAT8_E4M3: convert_as(FLOAT8_E4M3, t, values, slab, keys); break;
    default: convert_as(FLOAT8_E5M2, t, values, slab, keys);
    }
}
