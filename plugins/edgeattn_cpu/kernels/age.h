// A full int8 slab into a 4-bit one, and back. edgeattn/plugin/ageing.py is the same in NumPy, and says why.

// One token's bytes, as floats.
INLINE void widen_bytes(float *row, const uint8_t *stored, int64_t dim, int bias, float scale) {
    for (int64_t i = 0; i < dim; i += LANES)
        store(row + i, to_floats((load_octets(stored + i) ^ (128 - bias)) - 128) * scale);
}

static void get_key(float *key, char *slab, const cpu_slab *shape, int64_t slot, int64_t dim) {
    const slab_floats page = floats_of(slab, shape);
    const char *column = slab + (slot & -PANEL) * dim + slot % PANEL * DEPTH;
    uint8_t stored[MAX_DIM];
    for (int64_t i = 0; i < dim; i += DEPTH) memcpy(stored + i, column + i * PANEL, DEPTH);
    widen_bytes(key, stored, dim, KEY_BIAS, page.key_scales[slot]);
    add_to_row(key, page.key_weights[slot], page.key_offset, dim);
}

static void get_value(float *value, char *slab, const cpu_slab *shape, int64_t slot, int64_t dim) {
    uint8_t stored[MAX_DIM];
    for (int64_t i = 0; i < dim; i += PANEL) {
        const cell *cells =
            (const cell *)(slab + shape->values_at + i * shape->page_size) + slot / DEPTH * PANEL;
        for (int j = 0; j < PANEL; j++) stored[i + j] = (uint8_t)(cells[j] >> slot % DEPTH * 8);
    }
    widen_bytes(value, stored, dim, VALUE_BIAS, floats_of(slab, shape).value_scales[slot]);
}

// Stores x as a bfloat16, and returns what that holds.
INLINE float put_bfloat16(uint16_t *to, float x) {
    uint32_t word;
    memcpy(&word, &x, sizeof word);
    word = isnan(x) ? 0x7fc00000 : (word + 0x8000) & 0xffff0000;
    *to = (uint16_t)(word >> 16);
    memcpy(&x, &word, sizeof x);
    return x;
}

// row = scale * (2 * codes - 15), with a code in each byte. Returns the scale.
static float encode_codes(char *codes, const float *row, int64_t dim) {
    const float largest = largest_in(row, dim), factor = largest > 0x1p-100f ? 8 / largest : 0;
    floats squares = {0}, overlap = {0};
    for (int64_t i = 0; i < dim; i += PANEL) {
        ints whole[PANEL_VECTORS];
        UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {
            const floats steps = load(row + i + j * LANES) * factor;
            whole[j] = nearest(-max_floats(splat(-15), -max_floats(splat(0), steps + 7.5f))) & 15;
            squares += steps * steps, overlap += steps * to_floats(2 * whole[j] - 15);
        }
        operand narrow[PANEL];
        store_operands(narrow, whole);
        for (int j = 0; j < PANEL; j++) codes[i + j] = (char)narrow[j];
    }
    return largest / 8 * (sum_of_lanes(squares) / fmaxf(sum_of_lanes(overlap), 1));
}

// Codes that lie as int8's bytes do, into half the room.
static void pair_codes(char *restrict to, const char *restrict codes, int64_t count) {
    enum { GROUP = PANEL * DEPTH };
    for (int64_t i = 0; i < count; i += 2 * GROUP)
        for (int j = 0; j < GROUP; j++) to[i / 2 + j] = (char)(codes[i + j] | codes[i + GROUP + j] << 4);
}

// The mean direction of the usable keys, as the aged slab will hold it.
static void find_offset(float *offset, uint16_t *stored, char *slab, const cpu_slab *shape, int64_t dim) {
    float key[MAX_DIM];
    memset(offset, 0, dim * sizeof(float));
    for (int64_t slot = 0; slot < shape->page_size; slot++) {
        get_key(key, slab, shape, slot, dim);
        const float norm2 = dot(key, key, dim);
        if (is_usable(norm2) && floats_of(slab, shape).key_weights[slot] != 0)
            add_to_row(offset, 1 / sqrtf(norm2), key, dim);
    }
    for (int64_t i = 0; i < dim; i++) offset[i] = put_bfloat16(stored + i, offset[i]);
}

static void age(const cpu_pool *pool, char *source, char *target) {
    const cpu_slab *shape = &pool->slab;
    const int64_t tokens = shape->page_size, dim = padded(pool->head_dim),
                  value_dim = padded(pool->value_dim);
    uint16_t *key_scales = (uint16_t *)(target + pool->aged_slab.floats_at),
             *key_weights = key_scales + tokens, *value_scales = key_weights + tokens;
    float offset[MAX_DIM], row[MAX_DIM];
    char codes[MAX_DIM];
    cell all_codes[MAX_PAGE * MAX_DIM / DEPTH];

    memset(all_codes, 0, tokens * dim);
    find_offset(offset, value_scales + tokens, source, shape, dim);
    const float offset_norm2 = dot(offset, offset, dim);
    for (int64_t slot = 0; slot < tokens; slot++) {
        get_key(row, source, shape, slot, dim);
        const float weight = dot(row, offset, dim) / offset_norm2;
        add_to_row(row, -put_bfloat16(key_weights + slot, isfinite(weight) ? weight : 0), offset, dim);
        put_bfloat16(key_scales + slot, encode_codes(codes, row, dim));
        put_key(INT8, (char *)all_codes, codes, slot, dim);
    }
    pair_codes(target, (char *)all_codes, tokens * dim);

    memset(all_codes, 0, tokens * value_dim);
    for (int64_t slot = 0; slot < tokens; slot++) {
        get_value(row, source, shape, slot, value_dim);
        put_bfloat16(value_scales + slot, encode_codes(codes, row, value_dim));
        put_value(INT8, (char *)all_codes, codes, slot, value_dim, tokens);
    }
    pair_codes(target + pool->aged_slab.values_at, (char *)all_codes, tokens * value_dim);
}

INLINE void widen_codes(char *to, const char *pairs, int64_t size, int bias, const char *ahead) {
    enum { GROUP = PANEL * DEPTH };
    for (int64_t i = 0; i < size; i += GROUP) {
        prefetch(ahead, i);
        UNROLLED_FOR (int j = 0; j < GROUP; j += (int)sizeof(bits)) {
            const bits both = (bits)load_bytes(pairs + i + j);
            UNROLLED_FOR (int high = 0; high < 2; high++) {
                const bits plus_128 = ((high ? both >> 3 : both << 1) & 0x1e1e1e1e) + 0x71717171;
                const bits stored = bias ? plus_128 : plus_128 ^ 0x80808080;
                memcpy(to + 2 * i + high * GROUP + j, &stored, sizeof stored);
            }
        }
    }
}

// An aged slab as an int8 one whose bytes are 2 * code - 15, so that the kernels get the same bits from both.
static void widen_slab(const cpu_pool *pool, char *target, const char *source, const char *ahead) {
    const cpu_slab *shape = &pool->aged_slab;
    widen_codes(target, source, shape->values_at, KEY_BIAS, ahead);
    widen_codes(target + pool->slab.values_at, source + shape->values_at, shape->floats_at - shape->values_at,
                VALUE_BIAS, ahead + shape->values_at);
    float *wide = floats_of(target, &pool->slab).key_scales;
    for (int64_t i = 0; i < 3 * shape->page_size + padded(pool->head_dim); i += LANES)
        store(wide + i, load_floats(INT4, source + shape->floats_at, i));
}
