// A weight matrix on the device. edgeattn/gpu/model/packing.py writes it.
//
// Outputs come in panels of 16, and inputs in steps of 32, both padded. A chunk is 16 bytes of one output's
// weights. Neighbouring threads take neighbouring outputs, so a panel's chunk is one coalesced load.
//
//     chunks   uint4 [panels][steps][STEP_CHUNKS][PANEL]
//     scales   uint  [panels][blocks][PANEL]      a float, whose lowest BITS bits are also the zero point

#define PANEL 16
#define STEP 32
#define STEP_QUADS (STEP / 4)
#define STEP_CHUNKS (BITS / 4)
#define CHUNK_QUADS (STEP_QUADS / STEP_CHUNKS)

STRUCT(Matrix) {
    int chunks_at, scales_at;
    int inputs, block_shift;
};

#if BITS != 0
INLINE int steps_of(Matrix matrix) { return (matrix.inputs + STEP - 1) / STEP; }

// `quad` counts fours of inputs.
INLINE int chunk_index(Matrix matrix, int panel, int lane, int quad) {
    return matrix.chunks_at + (panel * steps_of(matrix) * STEP_CHUNKS + quad / CHUNK_QUADS) * PANEL + lane;
}

INLINE int scale_index(Matrix matrix, int panel, int lane, int quad) {
    int blocks = ((steps_of(matrix) * STEP - 1) >> matrix.block_shift) + 1;
    return matrix.scales_at + (panel * blocks + (4 * quad >> matrix.block_shift)) * PANEL + lane;
}

INLINE uint word_of(uint4 chunk, int index) {
    return index == 0 ? chunk.x : index == 1 ? chunk.y : index == 2 ? chunk.z : chunk.w;
}

// The weights of one of a chunk's quads.
INLINE float4 weights_of(uint4 chunk, int quad, uint scale) {
#if BITS == 32
    return as_float4(chunk);
#elif BITS == 16
    return unpack_halves(make_uint2(word_of(chunk, 2 * quad), word_of(chunk, 2 * quad + 1)));
#else
    uint word = word_of(chunk, quad * BITS / 8) >> (quad * 4 * BITS % 32), mask = (1 << BITS) - 1;
    uint4 codes = make_uint4(word, word >> BITS, word >> 2 * BITS, word >> 3 * BITS) & mask;
    return convert_float4(convert_int4(codes)) * as_float(scale) - convert_float(scale & mask) * as_float(scale);
#endif
}
#endif
