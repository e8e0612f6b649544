// RMS or layer norm. The grid is (rows, runs of `size` columns), and a run past `columns` is only copied.

CONSTANT(0, THREADS)

// Mirrors edgeattn.gpu.model.commands.
STRUCT(Args) {
    int width, size, columns, centered;
    float epsilon;
    int gain_at, bias_at;  // in `vectors`, where 0 means none
    int residual;
};

#define BUFFERS(reads, writes) reads(0, float, x) reads(1, float, vectors) writes(2, float, y)
#define LOCALS(array) array(float, sums, THREADS) array(float, squares, THREADS)
DECLARE

KERNEL {
    int at = GROUP(0) * args.width, first = GROUP(1) * args.size, end = min(first + args.size, args.width);
    float mean = 0.0f, spread = 0.0f, part = 0.0f;
    for (int k = first + THREAD; args.centered != 0 && k < end; k += THREADS) part += x[at + k];
    sums[THREAD] = part;
    SYNC();
    for (int i = 0; args.centered != 0 && i < THREADS; i++) mean += sums[i];
    mean /= convert_float(args.size);

    part = 0.0f;
    for (int k = first + THREAD; k < end; k += THREADS) part += (x[at + k] - mean) * (x[at + k] - mean);
    squares[THREAD] = part;
    SYNC();
    for (int i = 0; i < THREADS; i++) spread += squares[i];
    float factor = rsqrt(spread / convert_float(args.size) + args.epsilon);

    for (int k = first + THREAD; k < end; k += THREADS) {
        float value = first < args.columns ? (x[at + k] - mean) * factor : x[at + k];
        if (args.gain_at != 0) value *= vectors[args.gain_at + k];
        if (args.bias_at != 0) value += vectors[args.bias_at + k];
        y[at + k] = args.residual != 0 ? y[at + k] + value : value;
    }
}
