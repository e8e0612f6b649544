// As many multiply-adds as a device can do, on registers alone: of floats, or with a switch of bytes.

CONSTANT(0, THREADS)

#define CHAINS 16  // independent sums, so that none waits for its last step
#define STEPS 8    // of each, in a round

// Mirrors edgeattn.gpu.peak.
STRUCT(Args) {
    int rounds;
    float factor;
};

#define bytes(n) convert_uint4(make_int4(n, 0, 0, 0)).x
#if INTEGER_DOT
#define Sum int
#define next(sum, other) (sum + dot_bytes(bytes(other), as_uint(args.factor)))
#elif MIXED_DOT
#define Sum int
#define next(sum, other) (sum + dot_mixed_bytes(bytes(other), as_uint(args.factor)))
#else
#define Sum float
#define next(sum, other) (sum + other * args.factor)
#endif

#define BUFFERS(reads, writes) writes(0, Sum, y)
#define LOCALS(array)
DECLARE

KERNEL {
    int at = GROUP(0) * THREADS + THREAD;
    Sum sums[CHAINS], total = y[at];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = i == 0 ? total : next(sums[max(i - 1, 0)], total);
    for (int turn = 0; turn < args.rounds; turn++) {
        UNROLL for (int k = 0; k < STEPS; k++) {
            UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = next(sums[i], sums[(i + 1) % CHAINS]);
        }
    }
    UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
    y[at] = total;
}
