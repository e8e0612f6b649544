// The rotation of an int4 cache's tokens. edgeattn/op/hadamard.py says what it is and why.

INLINE void flip_signs(float *row, int64_t dim, float factor) {
    for (int64_t i = 0; i < dim; i += LANES) {
        const bits channel = (bits)lane_numbers() + (uint32_t)i;
        bits parity = channel & channel >> 1;
        UNROLLED_FOR (int shift = 4; shift; shift /= 2) parity ^= parity >> shift;
        store(row + i, (floats)((bits)(load(row + i) * factor) ^ parity << 31));
    }
}

INLINE void butterflies(float *row, int64_t dim, int64_t width) {
    for (int64_t i = 0; i < dim; i += LANES) {
        floats x = load(row + i);
        UNROLLED_FOR (int distance = 1; distance < LANES; distance *= 2) {
            const bits second = (bits)((lane_numbers() & distance) != 0) << 31;
            if (distance < width) x = swap_lanes(x, distance) + (floats)((bits)x ^ second);
        }
        store(row + i, x);
    }
    for (int64_t distance = LANES; distance < width; distance *= 2)
        for (int64_t first = 0; first < dim; first += 2 * distance)
            for (int64_t i = first; i < first + distance; i += LANES) {
                const floats a = load(row + i), b = load(row + i + distance);
                store(row + i, a + b), store(row + i + distance, a - b);
            }
}

// In place, of a padded row. Its padding mixes only with itself.
static __attribute__((noinline)) void rotate(float *row, int64_t dim, bool back) {
    const int64_t width = dim & -dim;
    if (back) butterflies(row, dim, width);
    flip_signs(row, dim, 1 / sqrtf((float)width));
    if (!back) butterflies(row, dim, width);
}
