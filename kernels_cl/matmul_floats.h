// matmul.cl in float32, for any weights and any device.

#define STAGED 4

INLINE float stage(BOUND int r, int four, int part) {
    float4 some = load_four(PASS r, four);
    slab[part * ROWS + r] = gained(PASS some, four);
    return add_dot(0.0f, some, some);
}

INLINE void multiply_four(BOUND INOUT(float, sums, SUMS), INOUT(uint4, chunk, WIDE), INOUT(uint, scale, WIDE), int four,
                          int part) {
    float4 weights[WIDE];
    UNROLL for (int w = 0; w < WIDE; w++) weights[w] = weights_of(chunk[w], four, scale[w]);
    UNROLL for (int r = 0; r < ROWS; r++) {
        float4 some = slab[(part + four) * ROWS + r];
        UNROLL for (int w = 0; w < WIDE; w++) sums[r * WIDE + w] = add_dot(sums[r * WIDE + w], some, weights[w]);
    }
}

INLINE void multiply(BOUND INOUT(float, sums, SUMS), PLACES, int step, int in_slab) {
    uint4 chunk[WIDE];
    uint scale[WIDE];
    UNROLL for (int c = 0; c < STEP_CHUNKS; c++) {
        UNROLL for (int w = 0; w < WIDE; w++) chunk[w] = load_chunk(PASS chunks_at[w], step, c * CHUNK);
        UNROLL for (int four = 0; four < CHUNK / 4; four++) {
            int k = c * CHUNK + 4 * four;
            if (k % SPAN == 0)
                UNROLL for (int w = 0; w < WIDE; w++)
                    scale[w] = BITS > 8 ? 0u : load_scale(PASS scales_at[w], step, k);
            multiply_four(PASS sums, chunk, scale, four, in_slab * (STEP / 4) + c * (CHUNK / 4));
        }
    }
}
