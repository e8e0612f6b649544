// A weight matrix on the device. edgeattn/gpu/model/packing.py writes it.
//
// Outputs come in panels of 16, and inputs in steps of 32, both padded. A chunk is 16 bytes of one output's
// weights. Neighbouring threads take neighbouring outputs, so a panel's chunk is one coalesced load.
//
//     chunks   uint4 [panels][steps][STEP_CHUNKS][PANEL]
//     scales   uint  [panels][blocks][PANEL]      a float, whose lowest BITS bits are also the zero point

#define PANEL 16
#define STEP 32
#define STEP_CHUNKS (BITS / 4)
#define CHUNK (128 / BITS)  // its weights

STRUCT(Matrix) {
    int chunks_at, scales_at;
    int inputs, block_shift;
};

#if BITS != 0
INLINE int steps_of(Matrix matrix) { return (matrix.inputs + STEP - 1) >> 5; }

// An output's later chunks and scales follow at every PANEL places.
INLINE int first_chunk(Matrix matrix, int column) {
    return matrix.chunks_at + (column & -PANEL) * steps_of(matrix) * STEP_CHUNKS + (column & (PANEL - 1));
}

INLINE int blocks_of(Matrix matrix) { return ((steps_of(matrix) * STEP - 1) >> matrix.block_shift) + 1; }

INLINE int first_scale(Matrix matrix, int column) {
    return matrix.scales_at + (column & -PANEL) * blocks_of(matrix) + (column & (PANEL - 1));
}

INLINE uint word_of(uint4 chunk, int index) {
    return index == 0 ? chunk.x : index == 1 ? chunk.y : index == 2 ? chunk.z : chunk.w;
}

#if BITS <= 8
#define CODE_MASK ((1u << BITS) - 1u)
#endif

// The weights of one of a chunk's fours.
INLINE float4 weights_of(uint4 chunk, int four, uint scale) {
#if BITS == 32
    return as_float4(chunk);
#elif BITS == 16
    return unpack_halves(make_uint2(word_of(chunk, 2 * four), word_of(chunk, 2 * four + 1)));
#else
    uint word = word_of(chunk, four * BITS / 8) >> (four * 4 * BITS % 32);
    uint4 codes = make_uint4(word, word >> BITS, word >> 2 * BITS, word >> 3 * BITS) & CODE_MASK;
    return convert_float4(convert_int4(codes)) * as_float(scale) - convert_float(scale & CODE_MASK) * as_float(scale);
#endif
}
#endif
