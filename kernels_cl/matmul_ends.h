// How every matmul kernel reads x and writes y. Include it after DECLARE.

// Of the group's row `r`. Past the last input there are zeros, and past the last row that row again.
INLINE float4 load_four(BOUND int r, int four) {
    int inputs = args.matrix.inputs, row = min(FIRST_ROW + r, args.end_row - 1);
    if (REGULAR != 0) return x_fours[row * (inputs >> 2) + four];
    float some[4];
    UNROLL for (int i = 0; i < 4; i++) some[i] = 4 * four + i < inputs ? x[row * inputs + 4 * four + i] : 0.0f;
    return FLOATS_AT(some, 0);
}

INLINE float4 gain_of(BOUND int four) { return as_float4(chunks[(args.gain_at >> 2) + four]); }
INLINE float4 gained(BOUND float4 some, int four) { return args.gain_at != 0 ? some * gain_of(PASS four) : some; }

// The RMS norm's, from the sum of a row's squares.
INLINE float norm_factor(BOUND float square) {
    return args.epsilon < 0.0f ? 1.0f : rsqrt(square / convert_float(args.matrix.inputs) + args.epsilon);
}

// Magnitudes are compared by their bits, among which a NaN is the largest, so that it reaches the result.
#define LEAST_MAGNITUDE 0x0e000000u  // 2^-99, by which it is still safe to divide
INLINE uint raise_magnitude(uint magnitude, float4 some) {
    uint4 bits = as_uint4(some) & 0x7fffffffu;
    return max(max(magnitude, max(bits.x, bits.y)), max(bits.z, bits.w));
}

// The first output of a pair.
INLINE int column_of(int pair) { return pair + (pair & -PANEL); }

INLINE void put(BOUND int r, int column, float value) {
    int at = (FIRST_ROW + r) * args.pitch + args.first_column + column;
    if (column < args.columns) y[at] = args.residual != 0 ? y[at] + value : value;
}

// From a pair's two dot products to y.
INLINE void finish(BOUND int r, int pair, float first, float second) {
    if (pair >= args.pairs || FIRST_ROW + r >= args.end_row) return;
    int column = column_of(pair);
    if (args.bias_at != 0) {
        first += as_float(words[args.bias_at + column]);
        second += as_float(words[args.bias_at + column + PANEL]);
    }
    first = args.after * activated(args.function, args.before * first);
    if (args.gated != 0) {
        put(PASS r, pair, first * second);
    } else {
        put(PASS r, column, first);
        put(PASS r, column + PANEL, args.after * activated(args.function, args.before * second));
    }
}
