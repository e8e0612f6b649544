// A causal convolution of each column. A thread slides a window of TAPS values down `chunk` rows of its column,
// so it reads each once. The grid is (groups of columns, chunks of rows, spans).

#include "activation.h"
#include "recurrent.h"

CONSTANT(0, THREADS)
CONSTANT(1, TAPS)

// Mirrors edgeattn.gpu.model.recurrent.
STRUCT(Args) {
    int spans_at, slot_floats;
    int columns;
    int chunk;  // TAPS - 1 at least, so that only a span's first chunk meets the state
    int function;
    float before, after;
};

// `weights` has a row for each tap, and then the bias.
#define BUFFERS(reads, writes) \
    reads(0, int, words) reads(1, float, x) reads(2, float, weights) writes(3, float, states) writes(4, float, y)
#define LOCALS(array)
DECLARE

// A row before the span's first is in the state.
INLINE float x_at(BOUND Span span, int row, int column) {
    if (row >= 0) return x[(span.first + row) * args.columns + column];
    return span.source < 0 ? 0.0f : states[span.source * args.slot_floats + (row + TAPS - 1) * args.columns + column];
}

KERNEL {
    READ_SPAN(span, args.spans_at + 4 * GROUP(2));
    int column = GROUP(0) * THREADS + THREAD, first = GROUP(1) * args.chunk, end = min(first + args.chunk, span.rows);
    if (column >= args.columns || first >= end) return;

    float taps[TAPS], window[TAPS], bias = weights[TAPS * args.columns + column];
    UNROLL for (int i = 0; i < TAPS; i++) taps[i] = weights[i * args.columns + column];
    UNROLL for (int i = 1; i < TAPS; i++) window[i] = x_at(PASS span, first + i - TAPS, column);

    // The oldest first, so that a state which moves up in its own slot is read before it is overwritten.
    ROLLED for (int i = 0; first == 0 && i < TAPS - 1; i++)
        states[span.target * args.slot_floats + i * args.columns + column] = x_at(PASS span, span.rows + i + 1 - TAPS, column);

    for (int row = first; row < end; row++) {
        int at = (span.first + row) * args.columns + column;
        UNROLL for (int i = 1; i < TAPS; i++) window[i - 1] = window[i];
        window[TAPS - 1] = x[at];
        float sum = bias;
        UNROLL for (int i = 0; i < TAPS; i++) sum += window[i] * taps[i];
        y[at] = args.after * activated(args.function, args.before * sum);
    }
}
