// Fours of numbers.

#define FLOATS_AT(array, at) make_float4(array[at], array[(at) + 1], array[(at) + 2], array[(at) + 3])
#define INTS_AT(array, at) make_int4(array[at], array[(at) + 1], array[(at) + 2], array[(at) + 3])
#define BITS_AT(array, at) make_uint4(array[at], array[(at) + 1], array[(at) + 2], array[(at) + 3])

INLINE float add_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
INLINE float4 add_dots(float4 sums, float4 a, float4 x, float4 y, float4 z, float4 w) {
    return make_float4(add_dot(sums.x, a, x), add_dot(sums.y, a, y), add_dot(sums.z, a, z), add_dot(sums.w, a, w));
}
INLINE float sum_of(float4 x) { return (x.x + x.y) + (x.z + x.w); }
INLINE float largest(float4 x) { return fmax(fmax(x.x, x.y), fmax(x.z, x.w)); }
