// One token's channels, as a row of floats padded with zeros to whole panels.

// multiply_add, for loops that the compiler vectorises: left to itself, it might fuse in a loop but not its
// tail.
INLINE float multiply_add_one(float a, float b, float c) {
#if defined __FMA__ || defined __aarch64__ || defined __FP_FAST_FMAF
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE const float *row_at(ea_rows rows, int64_t token, int64_t head) {
    return (const float *)((const char *)rows.data + token * rows.token + head * rows.head);
}

INLINE void load_row(float *restrict row, const float *restrict from, int64_t dim) {
    int64_t i = 0;
    for (; i + LANES <= dim; i += LANES) store(row + i, load(from + i));
    for (; i < padded(dim); i++) row[i] = i < dim ? from[i] : 0;
}

// load_row, through RoPE. `token` counts the step's tokens.
static void load_turned_row(float *restrict row, const float *restrict from, int64_t dim,
                            const ea_rotation *rotation, int64_t token) {
    load_row(row, from, dim);
    if (!rotation->cos) return;
    const int64_t pairs = rotation->pairs;
    const float *cos = rotation->cos + token * pairs, *sin = rotation->sin + token * pairs;
    if (rotation->interleaved) {
        for (int64_t i = 0; i < pairs; i++) {
            row[2 * i] = multiply_add_one(from[2 * i], cos[i], -from[2 * i + 1] * sin[i]);
            row[2 * i + 1] = multiply_add_one(from[2 * i + 1], cos[i], from[2 * i] * sin[i]);
        }
    } else {
        for (int64_t i = 0; i < pairs; i++)
            row[i] = multiply_add_one(from[i], cos[i], -from[pairs + i] * sin[i]);
        for (int64_t i = 0; i < pairs; i++)
            row[pairs + i] = multiply_add_one(from[pairs + i], cos[i], from[i] * sin[i]);
    }
}

INLINE void scale_row(float *row, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES) store(row + i, load(row + i) * factor);
}

INLINE void add_to_row(float *row, float factor, const float *other, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store(row + i, multiply_add(splat(factor), load(other + i), load(row + i)));
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    floats sum = {0};
    for (int64_t i = 0; i < count; i += LANES) sum = multiply_add(load(a + i), load(b + i), sum);
    return sum_of_lanes(sum);
}

INLINE float largest_in(const float *row, int64_t count) {
    bits largest = {0};
    for (int64_t i = 0; i < count; i += LANES) largest = max_bits(largest, (bits)load(row + i) & 0x7fffffff);
    return largest_magnitude(largest);
}

// How far operands reach, to be quantized against. Where a pair's products must fit 16 bits, it is the
// pair's sum that counts: a lone peak still gets all 8 bits, where a fixed limit would leave it 7.
INLINE bits reach_of_weights(floats x) { return (bits)(PAIRS_SATURATE ? x + swap_lanes(x, 1) : x); }

INLINE float reach_of_query(const float *row, int64_t count) {
    bits largest = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const floats x = load(row + i);
        largest = max_bits(largest, max_bits((bits)x & 0x7fffffff, reach_of_weights(x) & 0x7fffffff));
    }
    return largest_magnitude(largest);
}

// row = step * operands, with `steps` steps up to `largest`. The sum undoes a bias on the other side.
typedef struct {
    float step;
    int32_t sum;
} quantized;

INLINE quantized quantize(operand *operands, const float *row, int64_t count, float largest, int steps,
                          bool biased) {
    // A row too small to invert counts as zeros. One that is not finite keeps that in its step.
    const float factor = largest > 0x1p-100f ? (float)steps / largest : 0;
    bits sum = {0};
    for (int64_t i = 0; i < count; i += PANEL) {
        ints whole[PANEL_VECTORS];
        UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) {
            whole[j] = nearest(load(row + i + j * LANES) * factor);
            sum += (bits)whole[j];
        }
        store_operands(operands + i, whole);
    }
    const int32_t total = biased && isfinite(largest) ? (int32_t)sum_of_lanes(to_floats((ints)sum)) : 0;
    return (quantized){largest / (float)steps, total};
}
