// Draw a token from logits, for sampling.py. NumPy's twenty calls would cost a tenth of a step.
//
// Nothing is sorted. A token is drawn from all, and is within top-p if the likelier ones weigh less than p.
// If it is not, neither is any less likely one, and the draw is repeated among the likelier. That is exact.
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "native.h"

#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

#ifndef LANES
#define LANES 4 // NEON's and SSE's
#endif

enum { MOST_BLOCKS = 1024, RUN = 64 };
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

typedef struct {
    double temperature; // 0 for the likeliest token
    double top_p, min_p;
    int64_t top_k;   // 0 for all
    uint64_t random; // the generator's state
} ea_sampler;

// The logits in blocks. With a block's peak known, most searches pass over most blocks.
typedef struct {
    const float *logits;
    int64_t count, block_size, blocks;
    float best, rate; // a token weighs 2^((logit - best) * rate)
    float peaks[MOST_BLOCKS], weights[MOST_BLOCKS];
    float tail[RUN]; // the last logits, filled up to a whole run
} row;

static inline floats splat(float x) { return x - (floats){0}; }

static inline floats larger(floats a, floats b) {
#if LANES == 8
    return __builtin_ia32_maxps256(a, b);
#elif defined __SSE__
    return __builtin_ia32_maxps(a, b);
#elif defined __ARM_NEON
    return vmaxq_f32(a, b);
#else
    return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b));
#endif
}

// Folds each lane of `x` with the `other`s, until all hold the same.
#define ACROSS_LANES(x, statement)                                                                           \
    _Pragma("GCC unroll 4") for (int distance = LANES / 2; distance; distance /= 2) {                        \
        __typeof__(x) other = x;                                                                             \
        _Pragma("GCC unroll 8") for (int lane = 0; lane < LANES; lane++) other[lane] = x[lane ^ distance];   \
        statement;                                                                                           \
    }

static inline floats load(const float *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

static inline const float *run_at(const row *r, int64_t at) {
    return at + RUN <= r->count ? r->logits + at : r->tail;
}

// For each vector `x` of the block's logits.
#define FOR_BLOCK(statement)                                                                                 \
    for (int64_t at = block * r->block_size; at < (block + 1) * r->block_size && at < r->count; at += RUN) { \
        const float *run = run_at(r, at);                                                                    \
        _Pragma("GCC unroll 4") for (int i = 0; i < RUN; i += LANES) {                                       \
            const floats x = load(run + i);                                                                  \
            statement;                                                                                       \
        }                                                                                                    \
    }

// Whether all are numbers, and the best is finite.
static bool find_peaks(row *r) {
    ints nan = {0};
    r->best = -INFINITY;
    for (int64_t block = 0; block < r->blocks; block++) {
        floats peaks = splat(-INFINITY);
        FOR_BLOCK(nan |= x != x; peaks = larger(peaks, x));
        ACROSS_LANES(peaks, peaks = larger(peaks, other));
        r->peaks[block] = peaks[0], r->best = peaks[0] > r->best ? peaks[0] : r->best;
    }
    ACROSS_LANES(nan, nan |= other);
    return !nan[0] && isfinite(r->best);
}

// How many logits reach `least`, or any number above `enough`.
static int64_t count_from(const row *r, float least, int64_t enough) {
    int64_t count = 0;
    for (int64_t block = 0; block < r->blocks && count <= enough; block++) {
        if (r->peaks[block] < least) continue;
        ints found = {0};
        FOR_BLOCK(found -= x >= least);
        ACROSS_LANES(found, found += other);
        count += found[0];
    }
    return count;
}

// What the k likeliest tokens reach, and of the others only those that tie with the last. By bisection.
static float least_of_top(const row *r, int64_t k, float low) {
    if (count_from(r, r->best, k) >= k) return r->best;
    for (float high = r->best;;) {
        const float middle = low / 2 + high / 2;
        if (middle <= low || middle >= high) return low;
        const int64_t count = count_from(r, middle, k);
        if (count == k) return middle;
        *(count > k ? &low : &high) = middle;
    }
}

// Within 4e-6, and 0 for a logit below `least`. 2^y is 2^whole times a polynomial of what is left.
static inline floats weights_of(const row *r, floats x, float least) {
    const float rounder = 0x1.8p23f + 127;
    const floats y = (x - r->best) * r->rate, whole = y + rounder, rest = y - (whole - rounder);
    const floats power =
        (((rest * 9.5828e-3f + 5.59064e-2f) * rest + 0.240241f) * rest + 0.6931242f) * rest + 1;
    return (floats)((x >= least) & (ints)(power * (floats)((bits)whole << 23)));
}

// Sets each block's weight to that of its tokens from `least` up, and returns the sum.
static double weigh(row *r, float least) {
    double total = 0;
    for (int64_t block = 0; block < r->blocks; block++) {
        r->weights[block] = 0;
        if (r->peaks[block] < least) continue;
        floats sum = {0};
        FOR_BLOCK(sum += weights_of(r, x, least));
        ACROSS_LANES(sum, sum += other);
        total += r->weights[block] = sum[0];
    }
    return total;
}

// The token at which the running weight passes `point`. Where rounding leaves it short, the last that could.
static int64_t token_at(const row *r, float least, double point) {
    int64_t block = 0, token = 0;
    for (int64_t next = 0; next < r->blocks && point >= 0; next++)
        if (r->weights[next] > 0) block = next, point -= r->weights[next];
    point = fmax(point + r->weights[block], 0);
    for (int64_t at = block * r->block_size; at < (block + 1) * r->block_size && at < r->count && point >= 0;
         at++) {
        const float weight = weights_of(r, splat(r->logits[at]), least)[0];
        if (weight > 0) token = at, point -= weight;
    }
    return token;
}

// The least finite float that reaches `x`.
static float reaching(double x) {
    const float nearest = (float)fmax(x, -FLT_MAX);
    return nearest < x ? nextafterf(nearest, INFINITY) : nearest;
}

// In [0, 1), by SplitMix64.
static double uniform(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return (double)((x ^ x >> 31) >> 11) * 0x1p-53;
}

// The token, or -1 if a logit is NaN or the best is infinite.
EA_EXPORT int64_t ea_sample(ea_sampler *s, const float *logits, int64_t count) {
    row r;
    r.logits = logits, r.count = count;
    r.block_size = (count / (MOST_BLOCKS * RUN) + 1) * RUN;
    r.blocks = (count + r.block_size - 1) / r.block_size;
    for (int i = 0; i < RUN; i++) r.tail[i] = i < count % RUN ? logits[count / RUN * RUN + i] : -INFINITY;
    if (!find_peaks(&r)) return -1;
    if (!s->temperature) {
        int64_t token = 0;
        for (const float *peak = r.peaks; *peak != r.best; peak++) token += r.block_size;
        while (logits[token] != r.best) token++;
        return token;
    }

    // Below 2^-100 of the best, no token would ever be drawn, and weights would soon leave float's range.
    r.rate = (float)(1.4426950408889634 / s->temperature);
    float least = reaching(r.best - 100. / r.rate);
    if (s->top_k && s->top_k < count) least = least_of_top(&r, s->top_k, least);

    double total = weigh(&r, least);
    const double limit = s->top_p * total; // top-p comes first, so it counts what min-p then removes
    if (s->min_p) {
        const float likely = reaching(r.best + s->temperature * log(s->min_p));
        if (likely > least) total = weigh(&r, least = likely);
    }
    for (;;) {
        const int64_t token = token_at(&r, least, uniform(&s->random) * total);
        if (s->top_p == 1 || logits[token] == r.best) return token;
        least = nextafterf(logits[token], INFINITY);
        if ((total = weigh(&r, least)) < limit) return token;
    }
}

// Whether this processor, and its system, can run ea_sample_avx2.
#ifndef __x86_64__
EA_EXPORT bool ea_has_avx2(void) { return false; }
#elif LANES == 4
#include <cpuid.h>

EA_EXPORT bool ea_has_avx2(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_FMA) || !(c & bit_OSXSAVE)) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    const bool saves_ymm = (a & 6) == 6;
    return saves_ymm && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}
#endif
