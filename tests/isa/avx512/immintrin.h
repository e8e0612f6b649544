// Stands in for the compiler's header, so that the AVX-512 kernels run on a processor with only AVX2.
// SIMDe supplies the arithmetic. It lacks the conversions, which are made here from two halves.
#include_next <immintrin.h>

#ifndef EDGEATTN_EMULATED_IMMINTRIN_H
#define EDGEATTN_EMULATED_IMMINTRIN_H

#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/set1.h>

#define __m512i simde__m512i
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_loadu_si512 simde_mm512_loadu_si512
#define _mm512_max_epu32 simde_mm512_max_epu32
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32

typedef union {
    simde__m512 whole;
    __m256 halves[2];
} emulated_floats;

#define _mm512_cvtph_ps emulated_cvtph_ps
static inline simde__m512 emulated_cvtph_ps(__m256i x) {
    const __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
    return (emulated_floats){.halves = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.whole;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding)                                                                         \
    _mm256_set_m128i(_mm256_cvtps_ph((emulated_floats){x}.halves[1], rounding),                              \
                     _mm256_cvtps_ph((emulated_floats){x}.halves[0], rounding))

#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
static inline simde__m512i emulated_cvtepu8_epi32(__m128i x) {
    typedef int32_t wide __attribute__((vector_size(64)));
    typedef uint8_t narrow __attribute__((vector_size(16)));
    return (simde__m512i) __builtin_convertvector((narrow)x, wide);
}

#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
static inline simde__m512i emulated_cvtepu16_epi32(__m256i x) {
    typedef int32_t wide __attribute__((vector_size(64)));
    typedef uint16_t narrow __attribute__((vector_size(32)));
    return (simde__m512i) __builtin_convertvector((narrow)x, wide);
}

// The matmuls' assembly, as calls: inlined into every tile, SIMDe would take minutes to compile.
#define ACCUMULATE(instruction, sum, a, b) emulated_##instruction((void *)&(sum), (void *)&(a), (void *)&(b))

static __attribute__((noinline)) void emulated_vpdpbusd(void *sum, const void *a, const void *b) {
    const simde__m512i x = simde_mm512_dpbusd_epi32(simde_mm512_loadu_si512(sum), simde_mm512_loadu_si512(a),
                                                    simde_mm512_loadu_si512(b));
    __builtin_memcpy(sum, &x, sizeof x);
}

static __attribute__((noinline)) void emulated_vfmadd231ps(float *sum, const float *a, const float *b) {
    for (int i = 0; i < 16; i++) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
}

#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8
static inline __m128i emulated_cvtepi32_epi8(simde__m512i x) {
    typedef int32_t wide __attribute__((vector_size(64)));
    typedef int8_t narrow __attribute__((vector_size(16)));
    return (__m128i) __builtin_convertvector((wide)x, narrow);
}

#endif
