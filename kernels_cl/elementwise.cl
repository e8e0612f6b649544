// activation(x) * times * gain + bias, from some columns of x to some of y. The grid is (rows, runs of columns).

#include "activation.h"

CONSTANT(0, THREADS)

// Mirrors edgeattn.gpu.model.commands.
STRUCT(Args) {
    int columns, x_pitch, x_first, y_pitch, y_first;
    int function;
    float before, after;
    int multiplies;
    int gain_at, bias_at;  // in `vectors`, where 0 means none
    int residual;
};

#define BUFFERS(reads, writes) reads(0, float, x) reads(1, float, times) reads(2, float, vectors) writes(3, float, y)
#define LOCALS(array)
DECLARE

KERNEL {
    int k = GROUP(1) * THREADS + THREAD;
    if (k >= args.columns) return;
    int from = GROUP(0) * args.x_pitch + args.x_first + k, to = GROUP(0) * args.y_pitch + args.y_first + k;
    float value = args.after * activated(args.function, args.before * x[from]);
    if (args.multiplies != 0) value *= times[from];
    if (args.gain_at != 0) value *= vectors[args.gain_at + k];
    if (args.bias_at != 0) value += vectors[args.bias_at + k];
    y[to] = args.residual != 0 ? y[to] + value : value;
}
