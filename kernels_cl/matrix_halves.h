// Weights as pairs of float16. One mask takes two codes out of a word, so the pairs of eight inputs are
//
//     4 bits   (0, 4) (1, 5) (2, 6) (3, 7)
//     8 bits   (0, 2) (1, 3) (4, 6) (5, 7)

// The first or the second four of eight inputs, when they are paired as the weights are.
INLINE half4 paired(float4 a, float4 b, int second) {
    if (BITS == 4) return convert_half4(second != 0 ? make_float4(a.z, b.z, a.w, b.w) : make_float4(a.x, b.x, a.y, b.y));
    float4 some = second != 0 ? b : a;
    return convert_half4(BITS == 8 ? some.xzyw : some);
}

#if BITS <= 8
// With these bits above it, a code reads as the float16 1024 + code.
#define HALVES_OF_1024 0x64006400u

INLINE half2 zero_pair(uint scale) { return as_half2((scale & CODE_MASK) * 0x10001u | HALVES_OF_1024); }

// One of a chunk's pairs, less the zero point. It is exact.
INLINE half2 code_pair(uint4 chunk, int pair, half2 zero) {
    uint word = word_of(chunk, pair * BITS / 16) >> (pair * BITS % 16);
    return as_half2((word & CODE_MASK * 0x10001u) | HALVES_OF_1024) - zero;
}
#endif
