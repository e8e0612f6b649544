// A row of activations into the layout that matmul.h draws.

typedef int8_t sixteen __attribute__((vector_size(PANEL)));

// A unit's low halves are its even inputs, and its high halves the odd. Activations follow that order.
INLINE sixteen evens_then_odds(sixteen x) {
    sixteen from = {0};
    UNROLLED_FOR (int i = 0; i < PANEL; i++)
        from[i] = (int8_t)((i & -2 * UNIT) + i % UNIT * 2 + i / UNIT % 2);
#ifdef __clang__
    sixteen sorted = x;
    UNROLLED_FOR (int i = 0; i < PANEL; i++) sorted[i] = x[from[i]];
    return sorted;
#else
    return __builtin_shuffle(x, from);
#endif
}

// Sums start at ROUNDER's bits, and so are floats already: ROUNDER more than the truth. The scale has two
// bits fewer than a float, which makes the bias that takes ROUNDER out exact.
INLINE group_terms quantize_group(int width, int size, const float *x, int row, int8_t *pair) {
    typedef operand operands __attribute__((vector_size(PANEL * sizeof(operand))));
    operands whole[GROUP / PANEL];
    const float largest = PAIRS_SATURATE && width == 8 ? reach_of_query(x, size) : largest_in(x, size);
    const quantised group = quantise((operand *)whole, x, size, largest, 127, true);
    UNROLLED_FOR (int k = 0; k < size; k += PANEL) {
        sixteen some = __builtin_convertvector(whole[k / PANEL], sixteen);
        if (width == 4) some = evens_then_odds(some);
        UNROLLED_FOR (int i = 0; i < PANEL; i += 8)
            memcpy((int8_t *)activation_at(pair, row, k + i), (const int8_t *)&some + i, 8);
    }
    const float scale = ((floats)((bits)splat(group.step) & ~3u))[0], minus_sum = (float)-group.sum;
    const int zero = SIGNED_CODES && width == 8 ? 0 : 1 << (width - 1);
    return (group_terms){ROUNDER + (float)zero * minus_sum, minus_sum, scale, -ROUNDER * scale};
}

// Codes become floats where they lie in their word, without a shift. Each activation is divided by its code's
// place value instead. The last code alone is shifted down, since its top bit would be a sign.
INLINE int place_of_code(int width, int k) { return k * width % 32 == 32 - width ? 0 : k * width % 32; }

INLINE group_terms copy_group(int width, int size, const float *x, float *to) {
    floats sum = {0};
    UNROLLED_FOR (int k = 0; k < size; k += LANES) {
        floats factors = splat(1);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            if (width <= 8) factors[i] /= (float)(1 << place_of_code(width, k + i));
        store(to + k, load(x + k) * factors);
        sum += load(x + k);
    }
    if (width > 8) return (group_terms){0};
    const float minus_sum = -sum_of_lanes(sum);
    return (group_terms){.start = (float)(1 << (width - 1)) * minus_sum, .minus_sum = minus_sum};
}

INLINE void prepare_as(int width, int size, const cpu_matrix *m, const float *x, int64_t row,
                       char *prepared) {
    const bool int8 = width <= 8 && m->int8_activations;
    const int64_t groups = group_count(m), whole_groups = m->inputs / size, each = pair_bytes(size, int8);
    float last[GROUP] = {0};
    memcpy(last, x + whole_groups * size, (size_t)(m->inputs % size) * sizeof(float));
    for (int64_t group = 0; group < groups; group++) {
        const float *from = group < whole_groups ? x + group * size : last;
        group_terms *terms = (group_terms *)(prepared + (row / 2 * groups + group) * each);
        terms[row & 1] = int8 ? quantize_group(width, size, from, row & 1, (int8_t *)(terms + 2))
                              : copy_group(width, size, from, (float *)(terms + 2) + (row & 1) * size);
    }
}

static void prepare(const cpu_matrix *m, const float *x, int64_t row, char *prepared) {
    if (!is_quantized(m))
        prepare_as(32, GROUP, m, x, row, prepared);
    else if (group_size(m) == GROUP)
        m->bits == 4 ? prepare_as(4, GROUP, m, x, row, prepared) : prepare_as(8, GROUP, m, x, row, prepared);
    else
        m->bits == 4 ? prepare_as(4, GROUP / 2, m, x, row, prepared)
                     : prepare_as(8, GROUP / 2, m, x, row, prepared);
}
