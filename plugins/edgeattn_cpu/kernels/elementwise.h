// Norms, activations, gates, biases and residuals, on any instruction set's vectors.
//
// Callers cut rows only between panels, so a column always goes through the same instructions. No result
// depends on where its row lies, or on the rows around it.
#include "program.h"

INLINE floats load_some(const float *from, int64_t count) {
    if (count == LANES) return load(from);
    floats x = {0};
    for (int64_t i = 0; i < count; i++) x[i] = from[i];
    return x;
}

INLINE void store_some(float *to, floats x, int64_t count) {
    if (count == LANES)
        store(to, x);
    else
        for (int64_t i = 0; i < count; i++) to[i] = x[i];
}

INLINE floats magnitude_of(floats x) { return (floats)((bits)x & 0x7fffffff); }
INLINE floats either(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

// 1 / sigmoid(x) = 1 + e^-x. It overflows to infinity, by which a division gives the right 0.
INLINE floats inverse_sigmoid(floats x) {
    return 1 + exp2_floats(-max_floats(splat(-130), x * (float)LOG2_E), false);
}

// The normal distribution's integral up to x, within 2e-7: formula 7.1.26 of Abramowitz and Stegun.
INLINE floats normal_cdf(floats x) {
    const floats z = magnitude_of(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    const floats series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
    const floats tail = 0.5f * (series + 0.254829592f) * t * exp2_floats(z * z * (float)-LOG2_E, false);
    return either(x < 0, tail, 1 - tail);
}

INLINE floats activate(function_name function, floats x) {
    switch (function) {
    case RELU: return max_floats(splat(0), x);
    case SIGMOID: return 1 / inverse_sigmoid(x);
    case TANH: return tanh_floats(x);
    case SILU: return x / inverse_sigmoid(x);
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x / inverse_sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); // the root of 8 / pi
    default: return x;
    }
}

// Vectors of `count` columns go through each stage together: they share its test, and hide its latency.
INLINE void apply_to_vectors(function_name function, const elementwise_call *e, int64_t row, int64_t at,
                             int vectors, int64_t count) {
#define EACH_VECTOR UNROLLED_FOR (int j = 0; j < vectors; j++)
#define LOAD(from) load_some((from) + at + j * LANES, count)
    floats y[PANEL_VECTORS], times[PANEL_VECTORS];
    EACH_VECTOR y[j] = LOAD(e->x.data + row * e->x.stride);
    if (e->x_bias) EACH_VECTOR y[j] += LOAD(e->x_bias);
    EACH_VECTOR y[j] = activate(function, (y[j] - e->center) * e->activation.before) * e->activation.after;
    if (e->times.data) {
        EACH_VECTOR times[j] = LOAD(e->times.data + row * e->times.stride);
        if (e->times_bias) EACH_VECTOR times[j] += LOAD(e->times_bias);
        EACH_VECTOR y[j] *= times[j];
    }
    if (e->gain) EACH_VECTOR y[j] *= LOAD(e->gain);
    if (e->bias) EACH_VECTOR y[j] += LOAD(e->bias);
    if (e->residual.data) EACH_VECTOR y[j] += LOAD(e->residual.data + row * e->residual.stride);
    EACH_VECTOR store_some(e->out + row * e->out_stride + at + j * LANES, y[j], count);
#undef EACH_VECTOR
#undef LOAD
}

static void apply_to_last_columns(const elementwise_call *e, int64_t first) {
    for (int64_t row = 0; row < e->rows; row++)
        for (int64_t at = first; at < e->columns; at += LANES)
            apply_to_vectors((function_name)e->activation.function, e, row, at, 1, min64(e->columns - at, LANES));
}

INLINE void apply_to_whole_panels(function_name function, const elementwise_call *e) {
    for (int64_t row = 0; row < e->rows; row++)
        for (int64_t at = 0; at + PANEL <= e->columns; at += PANEL)
            apply_to_vectors(function, e, row, at, PANEL_VECTORS, LANES);
}

static void apply_elementwise(const elementwise_call *given) {
    const elementwise_call e = *given; // which no store below can change
    switch (e.activation.function) {
    case IDENTITY: apply_to_whole_panels(IDENTITY, &e); break;
    case SILU: apply_to_whole_panels(SILU, &e); break;
    case GELU_TANH: apply_to_whole_panels(GELU_TANH, &e); break;
    default: apply_to_whole_panels((function_name)e.activation.function, &e);
    }
    if (e.columns % PANEL) apply_to_last_columns(given, e.columns & -PANEL);
}

// Of x - center, or of its squares. Four sums take turns, so that none waits for the addition before.
INLINE float mean_of(const float *x, int64_t count, float center, bool squared) {
    floats sums[4] = {0};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES)
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            const floats y = load(x + at + i * LANES) - center;
            sums[i] += squared ? y * y : y;
        }
    for (; at < count; at += LANES) {
        const int32_t left = (int32_t)min64(count - at, LANES);
        const floats y = keep_where(lane_numbers() < left, load_some(x + at, left) - center);
        sums[0] += squared ? y * y : y;
    }
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / (float)count;
}

static moments measure_moments(const float *x, int64_t count, bool centered, float epsilon) {
    const float center = centered ? mean_of(x, count, 0, false) : 0;
    return (moments){center, 1 / sqrtf(mean_of(x, count, center, true) + epsilon)};
}

static const struct elementwise_kernels elementwise = {measure_moments, apply_elementwise};
