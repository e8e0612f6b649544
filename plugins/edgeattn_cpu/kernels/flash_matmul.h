// The two matmuls of a tile of query rows with a block of keys: scores, and weighted values.

// Up to BLOCK_KEYS keys, in whole slabs. Within a block, keys count from `first`.
typedef struct {
    int64_t first;
    const cpu_slab *shape;
    char *slabs[BLOCK_KEYS / PANEL];
    char *ahead[BLOCK_KEYS / PANEL]; // the slab a block later, to prefetch; or the same one
} block;

// Up to TILE_ROWS rows of a task, against the keys of a block that any of them sees.
typedef struct {
    const cpu_pool *pool;
    const block *block;
    range keys;
    int rows;
    workspace at; // moved to the tile's first row
    // Left by the softmax: the block's sums are weights.step * (operands . values), to be merged by these.
    merge_factors factors[TILE_ROWS];
    quantized weights[TILE_ROWS];
} tile;

INLINE void multiply_floats(element_type type, int rows, int panels, matmul_args p,
                            floats sums[TILE_ROWS][TILE_VECTORS]) {
    const int64_t size = element_bytes(type);
    const float *a = p.a;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < p.depth; k++) {
        floats b[TILE_VECTORS];
        UNROLLED_FOR (int j = 0; j < panels * PANEL_VECTORS; j++) {
            const char *from =
                p.b + j / PANEL_VECTORS * p.b_stride + (k * PANEL + j % PANEL_VECTORS * LANES) * size;
            if (j % PANEL_VECTORS == 0) prefetch(p.ahead, (k * panels + j / PANEL_VECTORS) * PANEL * size);
            b[j] = type == FLOAT16 ? load_halves(from) : load((const float *)from);
        }
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < panels * PANEL_VECTORS; j++)
                sums[i][j] = multiply_add(splat(a[i * p.a_stride + k]), b[j], sums[i][j]);
    }
}

// sums += a * b, over int8's bytes or an aged slab's codes.
INLINE void multiply_integers(element_type type, int rows, int panels, matmul_args p,
                              ints sums[TILE_ROWS][TILE_VECTORS]) {
    if (type == INT4)
        multiply_int4(rows, panels, p, sums);
    else
        multiply_int8(rows, panels, p, sums);
}

// Such a sum with what b's bytes or codes stand for. `total` is that of a's row.
INLINE floats unbiased(element_type type, ints sum, int bias, int32_t total) {
    return to_floats(type == INT4 ? sum + sum - 15 * total : sum - bias * total);
}

// Scores for `panels` panels of keys from `key` on, which is `slot` of slab `page`.
INLINE void score_panels(element_type type, int rows, int panels, const tile *t, int64_t page, int64_t slot,
                         int64_t key, const float on_offset[TILE_ROWS]) {
    const int64_t dim = padded(t->pool->head_dim);
    char *slab = t->block->slabs[page];
    const int64_t start = slot * bytes_of(type, dim);
    const matmul_args p = {
        .a = has_scales(type) ? t->at.query_operands : t->at.queries,
        .a_stride = dim,
        .b = slab + start,
        .b_stride = PANEL * bytes_of(type, dim),
        .depth = dim,
        .ahead = t->block->ahead[page] + paced(type, start),
    };
    float *scores = t->at.scores + key;

    if (!has_scales(type)) {
        floats sums[TILE_ROWS][TILE_VECTORS] = {0};
        multiply_floats(type, rows, panels, p, sums);
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < panels * PANEL_VECTORS; j++)
                store(scores + i * BLOCK_KEYS + j * LANES, sums[i][j]);
        return;
    }
    ints sums[TILE_ROWS][TILE_VECTORS] = {0};
    multiply_integers(type, rows, panels, p, sums);
    settle(rows, sums);
    const char *scales = find_floats(type, slab, t->block->shape, KEY_SCALES),
               *weights = find_floats(type, slab, t->block->shape, KEY_WEIGHTS);
    UNROLLED_FOR (int j = 0; j < panels * PANEL_VECTORS; j++) {
        const floats scale = load_floats(type, scales, slot + j * LANES),
                     weight = load_floats(type, weights, slot + j * LANES);
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            const query_row *row = &t->at.rows[i];
            const floats exact = unbiased(type, sums[i][j], KEY_BIAS, row->sum);
            store(scores + i * BLOCK_KEYS + j * LANES,
                  multiply_add(exact, scale * row->step, weight * on_offset[i]));
        }
    }
}

// Each query times a page's key offset, in float.
INLINE void score_offset(element_type type, int rows, const tile *t, int64_t page, float scores[TILE_ROWS]) {
    const int64_t dim = padded(t->pool->head_dim);
    const char *offset = find_floats(type, t->block->slabs[page], t->block->shape, KEY_OFFSET);
    floats sums[(TILE_ROWS + 3) & -4] = {0};
    for (int64_t k = 0; k < dim; k += PANEL)
        UNROLLED_FOR (int j = 0; j < PANEL; j += LANES)
            UNROLLED_FOR (int i = 0; i < rows; i++)
                sums[i] = multiply_add(load(t->at.queries + i * dim + k + j),
                                       load_floats(type, offset, k + j), sums[i]);
    UNROLLED_FOR (int i = 0; i < rows; i += 4) {
        const floats four = sums_of_lanes(sums + i);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            if (i + j < rows) scores[i + j] = four[j];
    }
}

INLINE void score_as(element_type type, int rows, const tile *t) {
    const cpu_slab *shape = t->block->shape;
    const int64_t end = padded(t->keys.end);
    int64_t key = t->keys.first & -PANEL;
    for (int64_t page = page_of(shape, key); key < end; page++) {
        float on_offset[TILE_ROWS] = {0};
        if (has_scales(type)) score_offset(type, rows, t, page, on_offset);
        const int64_t first = page * shape->page_size, stop = min64(end, first + shape->page_size);
        for (; TILE_PANELS > 1 && key + TILE_PANELS * PANEL <= stop; key += TILE_PANELS * PANEL)
            score_panels(type, rows, TILE_PANELS, t, page, key - first, key, on_offset);
        for (; key < stop; key += PANEL) score_panels(type, rows, 1, t, page, key - first, key, on_offset);
    }
}

// The weighted values in `panels` panels of channels from `channel` on.
INLINE void weigh_panels(element_type type, int rows, int panels, const tile *t, int64_t channel) {
    const cpu_slab *shape = t->block->shape;
    const int64_t value_dim = padded(t->pool->value_dim);
    // Any byte times a weight of 0 is 0. A float need not be, so floats stop exactly at the last key.
    const range keys = has_scales(type) ? (range){t->keys.first & -PANEL, padded(t->keys.end)} : t->keys;
    ints whole[TILE_ROWS][TILE_VECTORS] = {0};
    floats real[TILE_ROWS][TILE_VECTORS] = {0};

    for (int64_t key = keys.first, page = page_of(shape, key); key < keys.end; page++) {
        const int64_t first = page * shape->page_size, stop = min64(keys.end, first + shape->page_size);
        const char *values = t->block->slabs[page] + shape->values_at;
        const int64_t unread =
            bytes_of(type, (value_dim - channel) * shape->page_size - (key - first) * PANEL * panels);
        const matmul_args p = {
            .a = has_scales(type) ? (const void *)((const operand *)t->at.weight_operands + key)
                                  : t->at.scores + key,
            .a_stride = BLOCK_KEYS,
            .b = values + bytes_of(type, channel * shape->page_size + (key - first) * PANEL),
            .b_stride = bytes_of(type, PANEL * shape->page_size),
            .depth = stop - key,
            .ahead = t->block->ahead[page] + shape->bytes - paced(type, unread),
            .weights = true,
        };
        if (has_scales(type))
            multiply_integers(type, rows, panels, p, whole);
        else
            multiply_floats(type, rows, panels, p, real);
        key = stop;
    }

    if (has_scales(type)) settle(rows, whole);
    float *sums = t->at.result.sums + channel;
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        const quantized weights = t->weights[i];
        const merge_factors factors = t->factors[i];
        UNROLLED_FOR (int j = 0; j < panels * PANEL_VECTORS; j++) {
            float *sum = sums + i * value_dim + j * LANES;
            if (has_scales(type))
                real[i][j] = unbiased(type, whole[i][j], VALUE_BIAS, weights.sum) * weights.step;
            store(sum, merge_sums(load(sum), real[i][j], factors));
        }
    }
}

INLINE void weigh_as(element_type type, int rows, const tile *t) {
    const int64_t value_dim = padded(t->pool->value_dim);
    int64_t channel = 0;
    for (; TILE_PANELS > 1 && channel + TILE_PANELS * PANEL <= value_dim; channel += TILE_PANELS * PANEL)
        weigh_panels(type, rows, TILE_PANELS, t, channel);
    for (; channel < value_dim; channel += PANEL) weigh_panels(type, rows, 1, t, channel);
}

// Accumulators stay in registers only if the type and the number of rows are known when compiling.
#define WITH_ROWS(function, type, t)                                                                         \
    switch (t->rows) {                                                                                       \
    case 1: function(type, 1, t); break;                                                                     \
    case 2: function(type, 2, t); break;                                                                     \
    case 3: function(type, 3, t); break;                                                                     \
    case 4: function(type, 4, t); break;                                                                     \
    case 5: function(type, 5, t); break;                                                                     \
    default: function(type, TILE_ROWS, t);                                                                   \
    }

#define SPECIALISED(function, t)                                                                             \
    switch (t->block->shape->type) {                                                                         \
    case INT8: WITH_ROWS(function, INT8, t) break;                                                           \
    case FLOAT16: WITH_ROWS(function, FLOAT16, t) break;                                                     \
    default: WITH_ROWS(function, FLOAT32, t)                                                                 \
    }

static __attribute__((noinline)) void score(const tile *t) { SPECIALISED(score_as, t) }
static __attribute__((noinline)) void weigh_values(const tile *t) { SPECIALISED(weigh_as, t) }

// Apart, since in a still larger function GCC leaves some tiles on the stack.
static __attribute__((noinline)) void score_aged(const tile *t) { WITH_ROWS(score_as, INT4, t) }
static __attribute__((noinline)) void weigh_values_aged(const tile *t) { WITH_ROWS(weigh_as, INT4, t) }
