// A span of x on its way to being rounded: first it is measured, and then it is taken four at a time.
// A decode holds it in registers in between. A prefill has its sums there, and reads the span again.

DERIVED(SPAN_FOURS, SPAN / 4)
#define HELD INOUT(float4, held, SPAN_FOURS)
// Registers can be indexed only in an unrolled loop, and a rolled one needs fewer of them.
#define OVER_SPAN(i, count, statement)                    \
    if (ROWS == 1) {                                      \
        UNROLL for (int i = 0; i < count; i++) statement; \
    } else {                                              \
        ROLLED for (int i = 0; i < count; i++) statement; \
    }

// The sum of the squares before the gain, and the largest magnitude after it.
INLINE float2 measure_span(BOUND HELD, int r, int first) {
    float square = 0.0f;
    uint magnitude = LEAST_MAGNITUDE;
    if (ROWS == 1) {
        UNROLL for (int i = 0; i < SPAN_FOURS; i++) held[i] = load_four(PASS r, first + i);
        UNROLL for (int i = 0; i < SPAN_FOURS; i++) square = add_dot(square, held[i], held[i]);
        if (args.gain_at != 0) UNROLL for (int i = 0; i < SPAN_FOURS; i++) held[i] *= gain_of(PASS first + i);
        UNROLL for (int i = 0; i < SPAN_FOURS; i++) magnitude = raise_magnitude(magnitude, held[i]);
    } else {
        ROLLED for (int four = first; four < first + SPAN_FOURS; four++) {
            float4 some = load_four(PASS r, four);
            square = add_dot(square, some, some);
            magnitude = raise_magnitude(magnitude, gained(PASS some, four));
        }
    }
    return make_float2(square, as_float(magnitude));
}

INLINE float4 span_four(BOUND HELD, int r, int first, int i) {
    return ROWS == 1 ? held[i] : gained(PASS load_four(PASS r, first + i), first + i);
}
