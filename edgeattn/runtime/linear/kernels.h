// The products, two vectors of columns at a time: neighbours, or the same columns of the weights and the
// gate.
//
// A few rows are bound by memory, and stream each column's codes as they lie, with a word in each lane.
// More rows are bound by arithmetic. They share a panel of unpacked codes, with a column in each lane.
#include "round.h"

enum {
    STREAMED_ROWS = 3,
    STREAMS = 4,       // columns that share each load of the operands
    PANEL_BLOCKS = 32, // so that a panel stays in the first cache
    AHEAD_BLOCKS = 512,
};

// LANES columns of a matrix. Past the matrix's last, that one stands in.
typedef struct {
    matrix matrix;
    int64_t first, last;
} strip;

typedef struct {
    ints codes[PANEL_BLOCKS * 8][2]; // [word of operands][strip]
    ints scales[PANEL_BLOCKS][2];
} panel;

INLINE int64_t column_of(strip s, int index) { return least(s.first + index, s.last); }

// The codes that meet `operands[half]`, a byte each.
INLINE ints unpacked(int bits, ints words, int half) {
    return bits == 8 ? words ^ (int32_t)(flipped_bit() * 0x01010101u) : words >> 4 * half & 0x0f0f0f0f;
}

INLINE void prefetch(const void *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

// Lanes past `count` are finite, and meet zeros or nothing.
INLINE floats load_scales(const linear *l, const char *scales, int64_t first, int64_t count) {
    return l->scale_bytes == 2 ? load_halves(scales + 2 * first)
                               : (floats)load_some(scales + 4 * first, count);
}

// LANES blocks, counted through the whole matrix.
INLINE void prefetch_blocks(int bits, const linear *l, matrix m, int64_t first) {
    UNROLLED_FOR (int line = 0; line < LANES * bits / 16; line++)
        prefetch(m.codes, first * 4 * bits + 64 * line);
    prefetch(m.scales, first * l->scale_bytes);
}

INLINE void write_out(const linear *l, int64_t row, const strip strips[2], const floats sums[2]) {
    UNROLLED_FOR (int j = 0; j < 2; j++) {
        const int64_t first = strips[j].first, count = least(l->columns - first, LANES);
        if (count <= 0 || (j && l->gate.codes)) return;
        floats out = l->gate.codes ? sums[0] * silu(sums[1]) : sums[j];
        if (l->addend) out += (floats)load_some(l->addend + row * l->addend_stride + first, count);
        store_some(l->out + row * l->columns + first, out, count);
    }
}

// ---- A few rows.

typedef struct {
    matrix columns[STREAMS];
    int64_t ahead; // in blocks. The processor's own prefetching ends at each page
    floats scales[STREAMS], sums[STREAMS];
} streams;

// A vector of each column's words, from the blocks whose scales are loaded.
INLINE void stream_words(int bits, rounded_row x, int64_t first, int64_t word, int64_t count, streams *s) {
    const ints block_of_lane = (lane_numbers() + (int32_t)word) >> (bits == 4 ? 2 : 3);
    const int64_t at = first * bits + word, halves = 8 / bits;
    UNROLLED_FOR (int c = 0; c < STREAMS; c++) {
        const ints words = load_some(s->columns[c].codes + 4 * at, count);
        prefetch(s->columns[c].codes + 4 * at, s->ahead * 4 * bits);
        ints sum = start_sum(bits, 0);
        UNROLLED_FOR (int half = 0; half < halves; half++)
            sum = add_word(bits, sum, unpacked(bits, words, half), load(x.operands[half] + at));
        s->sums[c] += to_floats(end_sum(bits, sum)) * permute(s->scales[c], block_of_lane);
    }
}

// Adds up to LANES blocks of each column to its sum, which stays spread over the lanes.
INLINE void stream_blocks(int bits, const linear *l, rounded_row x, int64_t first, int64_t count,
                          streams *s) {
    UNROLLED_FOR (int c = 0; c < STREAMS; c++) {
        s->scales[c] = load_scales(l, s->columns[c].scales, first, count) * (floats)load(x.scales + first);
        prefetch(s->columns[c].scales, (first + s->ahead) * l->scale_bytes);
        s->sums[c] += s->scales[c] * to_floats(load(x.offsets + first));
    }
    int64_t word = 0;
    for (; word + LANES <= count * bits; word += LANES) stream_words(bits, x, first, word, LANES, s);
    if (word < count * bits) stream_words(bits, x, first, word, count * bits - word, s);
}

INLINE floats stream(int bits, const linear *l, rounded_row x, strip of) {
    const int64_t blocks = l->blocks;
    floats spread[LANES];
    for (int first = 0; first < LANES; first += STREAMS) {
        streams s;
        s.ahead = blocks < AHEAD_BLOCKS / STREAMS ? AHEAD_BLOCKS : STREAMS * blocks;
        UNROLLED_FOR (int c = 0; c < STREAMS; c++) {
            const int64_t start = column_of(of, first + c) * blocks;
            s.columns[c] =
                (matrix){of.matrix.codes + start * 4 * bits, of.matrix.scales + start * l->scale_bytes};
            s.sums[c] = (floats){0};
        }
        int64_t block = 0;
        for (; block + LANES <= blocks; block += LANES) stream_blocks(bits, l, x, block, LANES, &s);
        if (block < blocks) stream_blocks(bits, l, x, block, blocks - block, &s);
        UNROLLED_FOR (int c = 0; c < STREAMS; c++) spread[first + c] = s.sums[c];
    }
    UNROLLED_FOR (int count = LANES / 2; count; count /= 2)
        UNROLLED_FOR (int i = 0; i < count; i++) spread[i] = add_pairs(spread[2 * i], spread[2 * i + 1]);
    return spread[0];
}

// ---- More rows.

// A vector from each of a strip's columns is turned, so that x[i] has word or scale i of them all.
INLINE void unpack(int bits, const linear *l, strip s, span blocks, panel *p, int j) {
    const int64_t count = blocks.end - blocks.first, halves = 8 / bits;
    ints x[LANES];
    for (int64_t word = 0; word < count * bits; word += LANES) {
        const char *from = s.matrix.codes + 4 * (blocks.first * bits + word);
        UNROLLED_FOR (int c = 0; c < LANES; c++)
            x[c] =
                load_some(from + column_of(s, c) * l->blocks * 4 * bits, least(count * bits - word, LANES));
        transpose(x);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            UNROLLED_FOR (int half = 0; half < halves; half++)
                p->codes[(word + i) * halves + half][j] = unpacked(bits, x[i], half);
    }
    for (int64_t block = 0; block < count; block += LANES) {
        UNROLLED_FOR (int c = 0; c < LANES; c++)
            x[c] = (ints)load_scales(l, s.matrix.scales, column_of(s, c) * l->blocks + blocks.first + block,
                                     least(count - block, LANES));
        transpose(x);
        UNROLLED_FOR (int i = 0; i < LANES; i++) p->scales[block + i][j] = x[i];
    }
}

// Adds a panel's share to the sums of a tile's rows. Meanwhile it prefetches the strips in `next`, if any.
INLINE void multiply_tile(int bits, int rows, const linear *l, int64_t row, span blocks, const panel *p,
                          floats (*totals)[2], const strip *next) {
    const rounded_row x = rounded_at(l, row);
    const int64_t stride = rounded_bytes(l) / 4;
    floats sums[TILE_ROWS][2];
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int j = 0; j < 2; j++) sums[i][j] = blocks.first ? totals[i][j] : (floats){0};
    for (int64_t block = blocks.first; block < blocks.end; block++) {
        if (next)
            UNROLLED_FOR (int j = 0; j < 2; j++)
                prefetch_blocks(bits, l, next[j].matrix, next[j].first * l->blocks + block * LANES);
        ints whole[TILE_ROWS][2];
        UNROLLED_FOR (int i = 0; i < rows; i++)
            whole[i][0] = whole[i][1] = start_sum(bits, x.offsets[i * stride + block]);
        UNROLLED_FOR (int word = 0; word < 8; word++) {
            const ints *codes = p->codes[(block - blocks.first) * 8 + word];
            const int32_t *operands = x.operands[word % (8 / bits)] + block * bits + word / (8 / bits);
            UNROLLED_FOR (int i = 0; i < rows; i++)
                UNROLLED_FOR (int j = 0; j < 2; j++)
                    whole[i][j] = add_word(bits, whole[i][j], codes[j], operands[i * stride] - (ints){0});
        }
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int j = 0; j < 2; j++)
                sums[i][j] += to_floats(end_sum(bits, whole[i][j])) *
                              ((floats)p->scales[block - blocks.first][j] * x.scales[i * stride + block]);
    }
    UNROLLED_FOR (int i = 0; i < rows; i++)
        UNROLLED_FOR (int j = 0; j < 2; j++) totals[i][j] = sums[i][j];
}

INLINE void multiply_panels(int bits, const linear *l, span rows, const strip strips[4]) {
    panel p;
    floats totals[TASK_ROWS][2];
    for (span blocks = {0, 0}; blocks.end < l->blocks;) {
        blocks = (span){blocks.end, least(blocks.end + PANEL_BLOCKS, l->blocks)};
        for (int j = 0; j < 2; j++) unpack(bits, l, strips[j], blocks, &p, j);
        for (int64_t row = rows.first, tile; row < rows.end; row += tile) {
            floats(*sums)[2] = totals + (row - rows.first);
            const strip *next = row == rows.first ? strips + 2 : NULL;
            const int64_t left = rows.end - row;
            if (left >= TILE_ROWS)
                multiply_tile(bits, tile = TILE_ROWS, l, row, blocks, &p, sums, next);
            else if (left >= 2)
                multiply_tile(bits, tile = 2, l, row, blocks, &p, sums, next);
            else
                multiply_tile(bits, tile = 1, l, row, blocks, &p, sums, next);
            if (blocks.end == l->blocks)
                for (int64_t i = 0; i < tile; i++) write_out(l, row + i, strips, sums[i]);
        }
    }
}

// Strip `index` from a column on. A gate's strips take turns with those of the weights.
INLINE strip strip_at(const linear *l, int64_t first, int index) {
    if (!l->gate.codes) return (strip){l->weights, first + index * LANES, l->columns - 1};
    return (strip){index % 2 ? l->gate : l->weights, first + index / 2 * LANES, l->columns - 1};
}

INLINE void multiply_columns(int bits, const linear *l, span rows, span columns) {
    for (int64_t block = 0; block < AHEAD_BLOCKS; block += LANES) {
        prefetch_blocks(bits, l, l->weights, columns.first * l->blocks + block);
        if (l->gate.codes) prefetch_blocks(bits, l, l->gate, columns.first * l->blocks + block);
    }
    for (int64_t first = columns.first; first < columns.end; first = strip_at(l, first, 2).first) {
        strip strips[4]; // these two, and the next
        UNROLLED_FOR (int j = 0; j < 4; j++) strips[j] = strip_at(l, first, j);
        if (l->rows > STREAMED_ROWS) {
            multiply_panels(bits, l, rows, strips);
            continue;
        }
        for (int64_t row = rows.first; row < rows.end; row++) {
            floats sums[2];
            for (int j = 0; j < 2; j++) sums[j] = stream(bits, l, rounded_at(l, row), strips[j]);
            write_out(l, row, strips, sums);
        }
    }
}

static void multiply(const linear *call, span rows, span columns) {
    const linear l = *call; // which no store below can change
    if (l.bits == 4)
        multiply_columns(4, &l, rows, columns);
    else
        multiply_columns(8, &l, rows, columns);
}
