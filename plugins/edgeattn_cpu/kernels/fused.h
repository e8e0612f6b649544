// a * b + c, rounded once wherever the processor can.
//
// Left to itself a compiler fuses where it sees fit: either product of a * b + c * d, a loop's vectors but
// not its tail, or a tile of six rows but not of one. A row's bits would then depend on the code that it met.
#if defined __FMA__ || defined __aarch64__ || defined __FP_FAST_FMAF
#define CAN_FUSE 1
#else
#define CAN_FUSE 0
#endif

#ifdef __aarch64__
#include <arm_neon.h>
#endif

INLINE float fused_float(float a, float b, float c) { return CAN_FUSE ? fmaf(a, b, c) : a * b + c; }

INLINE floats fused(floats a, floats b, floats c) {
#if LANES == 16 && defined __AVX512F__
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined __aarch64__
    return vfmaq_f32(c, a, b);
#elif CAN_FUSE
    for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}
