// The multiply-adds a second that one core reaches with vpdpbusd, on registers alone.
//
//   cc -O2 -march=native benchmarks/peak.c -o peak && ./peak
#include <stdio.h>
#include <time.h>

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(void) {
    enum { TURNS = 10000000, SUMS = 8, BYTES = 64 };
    double best = 1e9;
    for (int round = 0; round < 20; round++) {
        const double start = now();
        for (int turn = 0; turn < TURNS; turn++)
            __asm__ volatile(".irp sum,2,3,4,5,6,7,8,9; vpdpbusd %%zmm0, %%zmm1, %%zmm\\sum; .endr" ::
                                 : "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9");
        const double seconds = now() - start;
        best = seconds < best ? seconds : best;
    }
    printf("%.0f billion a second\n", (double)TURNS * SUMS * BYTES / best / 1e9);
}
