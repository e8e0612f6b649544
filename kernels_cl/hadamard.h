// The rotation of an int4 cache's tokens. edgeattn/op/hadamard.py says what it is and why.
// Include it after DECLARE, in a kernel that has a local array of float4 named `vectors`.

INLINE float sign_of(int channel) {
    int parity = channel & (channel >> 1);
    UNROLL for (int shift = 4; shift > 0; shift >>= 1) parity ^= parity >> shift;
    return (parity & 1) != 0 ? -1.0f : 1.0f;
}

// These multiply quad `d` before the transform, and on the way back after it.
INLINE float4 signs_of(int d) {
    return make_float4(sign_of(4 * d), sign_of(4 * d + 1), sign_of(4 * d + 2), sign_of(4 * d + 3));
}

// In place, of the vector from `at` on. Each of `lanes` threads has written the quads from its `lane` on, in
// steps of `lanes`. Every thread of a group calls this, for its barriers. Only those with `mine` have a vector.
INLINE void hadamard(BOUND int at, int dim, bool mine, int lane, int lanes) {
    int width = dim & -dim, quads = mine ? (dim + 3) >> 2 : 0;
    for (int d = lane; d < quads; d += lanes) {
        float4 x = vectors[at + d] * rsqrt(convert_float(width));
        if (width > 1) x = make_float4(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
        if (width > 2) x = make_float4(x.x + x.z, x.y + x.w, x.x - x.z, x.y - x.w);
        vectors[at + d] = x;
    }
    SYNC();
    for (int apart = 1; 4 * apart < width; apart *= 2) {
        for (int d = lane; d < quads; d += lanes) {
            if ((d & apart) != 0) continue;
            float4 a = vectors[at + d], b = vectors[at + d + apart];
            vectors[at + d] = a + b;
            vectors[at + d + apart] = a - b;
        }
        SYNC();
    }
}
