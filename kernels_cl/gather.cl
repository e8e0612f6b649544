// Look rows up by index: in a weight matrix, or with BITS of 0 in another op's rows. A group has one row.
// Where the source is spread over several buffers, each dispatch fills in the rows that its own one has.

#include "matrix.h"

CONSTANT(0, THREADS)

// Mirrors edgeattn.gpu.model.commands.
STRUCT(Args) {
    Matrix matrix;
    int indices_at;
    int first, end;  // the indices of this source's rows
};

#if BITS == 0
#define BUFFERS(reads, writes) reads(0, int, indices) reads(1, float, x) writes(2, float, y)
#else
#define BUFFERS(reads, writes) \
    reads(0, int, indices) reads(1, uint4, chunks) reads(2, uint, words) writes(3, float, y)
#endif
#define LOCALS(array) array(int, index, 1)
DECLARE

KERNEL {
    if (THREAD == 0) index[0] = indices[args.indices_at + GROUP(0)];
    SYNC();
    if (index[0] < args.first || index[0] >= args.end) return;
    int row = index[0] - args.first, width = args.matrix.inputs;
#if BITS == 0
    for (int k = THREAD; k < width; k += THREADS) y[GROUP(0) * width + k] = x[row * width + k];
#else
    for (int four = THREAD; 4 * four < width; four += THREADS) {
        uint4 chunk = chunks[first_chunk(args.matrix, row) + 4 * four / CHUNK * PANEL];
        uint scale = BITS > 8 ? 0u : words[first_scale(args.matrix, row) + (4 * four >> args.matrix.block_shift) * PANEL];
        float4 some = weights_of(chunk, four % (CHUNK / 4), scale);
        int at = GROUP(0) * width + 4 * four, left = width - 4 * four;
        y[at] = some.x;
        if (left > 1) y[at + 1] = some.y;
        if (left > 2) y[at + 2] = some.z;
        if (left > 3) y[at + 3] = some.w;
    }
#endif
}
