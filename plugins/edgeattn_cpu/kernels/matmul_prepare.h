// A row of activations into the layout that matmul.h draws.

INLINE int place_of_word(int word) { return word / 2 * 16 + word % 2 * 4; }

INLINE char *prepared_row(const char *prepared, int64_t pair_stride, int64_t row) {
    return (char *)prepared + (row >> 1) * pair_stride + (row & 1) * 8;
}

// An even number of words, from an even one on.
INLINE void write_words(char *row, int first, const void *from, int count) {
    UNROLLED_FOR (int i = 0; i < count; i += 2)
        memcpy(row + place_of_word(first + i), (const char *)from + 4 * i, 8);
}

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

// How far a group reaches, in some lane. Where two products must fit 16 bits, their inputs' sum counts too.
INLINE bits reach_of_group(int width, int size, const float *x) {
    bits reach = {0};
    UNROLLED_FOR (int k = 0; k < size; k += LANES) {
        const floats some = load(x + k);
        reach = max_bits(reach, (bits)some & 0x7fffffff);
        if (PAIRS_SATURATE && width == 8)
            reach = max_bits(reach, (bits)(some + swap_lanes(some, 1)) & 0x7fffffff);
    }
    return reach;
}

// Returns the sum of the integers, spread over the lanes.
INLINE floats quantize_group(int width, int size, const float *x, float factor, char *row) {
    typedef operand operands __attribute__((vector_size(PANEL * sizeof(operand))));
    bits sum = {0};
    UNROLLED_FOR (int k = 0; k < size; k += PANEL) {
        ints whole[PANEL_VECTORS];
        UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++)
            sum += (bits)(whole[j] = nearest(load(x + k + j * LANES) * factor));
        operand narrow[PANEL];
        operands all;
        store_operands(narrow, whole);
        memcpy(&all, narrow, sizeof all);
        sixteen some = __builtin_convertvector(all, sixteen);
        if (width == 4) some = evens_then_odds(some);
        write_words(row, TERMS + k / 4, &some, PANEL / 4);
    }
    return to_floats((ints)sum);
}

// Four groups at a time, of which `count` are written. Their terms are worked out together, a lane each.
//
// Sums start at ROUNDER's bits, and so are floats already: ROUNDER more than the truth. The scale has two
// bits fewer than a float, which makes the bias that takes ROUNDER out exact.
INLINE void quantize_groups(int width, int size, const float *x, int count, char *row) {
    const int64_t each = pair_bytes(size, true);
    bits reaches[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) reaches[i] = reach_of_group(width, size, x + i * size);
    // A group too small to invert counts as zeros. One that is not finite keeps that in its scale.
    const floats reach = largest_magnitudes(reaches), factors = keep_where(reach > 0x1p-100f, 127 / reach);
    floats sums[4] = {0};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        if (i < count) sums[i] = quantize_group(width, size, x + i * size, factors[i], row + i * each);

    const float times = width == 4 && is_signed(4, true) ? 16 : 1; // such a code stays in a byte's high half
    const float zero = is_signed(width, true) ? 0 : (float)(1 << (width - 1));
    const floats minus_sum = sums_of_lanes(sums) * -times,
                 scale = (floats)((bits)(reach * (1 / (127 * times))) & ~3u);
    const floats terms[TERMS] = {ROUNDER + zero * minus_sum, minus_sum, scale, -ROUNDER * scale};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        UNROLLED_FOR (int term = 0; term < TERMS; term++)
            if (i < count) *(float *)(row + i * each + place_of_word(term)) = terms[term][i];
}

// Codes become floats where they lie in their 16 bits, without a shift. Each activation is divided by its
// code's place value instead.
INLINE int place_of_code(int width, int k) { return k * width % 16; }

INLINE void copy_group(int width, int size, const float *x, char *row) {
    floats sum = {0};
    UNROLLED_FOR (int k = 0; k < size; k += LANES) {
        floats factors = splat(1);
        UNROLLED_FOR (int i = 0; i < LANES; i++) factors[i] /= (float)(1 << place_of_code(width, k + i));
        const floats some = load(x + k) * factors;
        write_words(row, TERMS + k, &some, LANES);
        sum += load(x + k);
    }
    if (width > 8) return;
    const float minus_sum = -sum_of_lanes(sum);
    *(float *)(row + place_of_word(START)) = (float)(1 << (width - 1)) * minus_sum;
    *(float *)(row + place_of_word(MINUS_SUM)) = minus_sum;
}

INLINE void prepare_as(int width, int size, const cpu_matrix *m, const float *x, int64_t row,
                       char *prepared) {
    const bool int8 = width <= 8 && m->int8_activations;
    const int64_t inputs = m->inputs, groups = group_count(m), each = pair_bytes(size, int8);
    char *to = prepared_row(prepared, groups * each, row);
    for (int64_t group = 0; group < groups; group += 4, to += 4 * each) {
        const int count = (int)min64(groups - group, 4);
        const float *from = x + group * size;
        float last[4 * GROUP];
        if ((group + 4) * size > inputs) {
            UNROLLED_FOR (int k = 0; k < 4 * size; k += LANES) store(last + k, splat(0));
            from = memcpy(last, from, (size_t)(inputs - group * size) * sizeof(float));
        }
        if (int8)
            quantize_groups(width, size, from, count, to);
        else
            ROLLED_FOR (int i = 0; i < count; i++) copy_group(width, size, from + i * size, to + i * each);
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
