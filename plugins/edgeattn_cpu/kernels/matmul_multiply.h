// The matmul, written once and compiled once per instruction set. In each lane, for one output:
//
//   for each group of inputs, in order
//       sum = start + codes . activations      in integers or, input by input, in floats
//       total += sum * the block's scale
//
// Float weights go straight into the total, input by input.
//
// One row is bound by memory: it unpacks the weights in registers as they stream by. More rows are bound by
// arithmetic: a chunk of weights is unpacked into a buffer, which their tiles share. One tile serves both.
#include "matmul.h"
#include "matmul_pack.h"
#include "matmul_prepare.h"
#include "matmul_unpack.h"
#include "matmul_tile.h"

enum {
    BUFFER_SLOTS = 26 * 1024 / sizeof(buffer_slot), // it stays in the first cache
    ROW_AHEAD_BYTES = ROW_PANELS == 1 ? 4096 : 2048, // in each stream: how far one row prefetches
    // An unusual format needs more registers.
    ANY_INT8_ROWS = ROOM_FOR_TOTALS && INT8_ROWS > 4 ? 4 : INT8_ROWS,
    // Where a tile is narrower than a panel, the panel's parts take turns in the buffer.
    TURNS = SHARED_PANELS * PANEL_VECTORS / SHARED_VECTORS,
};

// ---- Sums stay in registers only if the format and the number of rows are known when compiling.

typedef void tile_kernel(const chunk *, const tile_place *);

// Those that read packed weights.
typedef struct {
    void (*unpack)(const chunk *, int first, line_share share, buffer_slot *to);
    tile_kernel *one_row;
} packed_kernels;

typedef struct {
    packed_kernels packed[2];      // [usual]
    tile_kernel *const *shared[2]; // [usual][rows]
} format_kernels;

#define TILE(name, rows, ...)                                                                                \
    static inline void matmul_##name##_##rows(const chunk *c, const tile_place *at) {                        \
        multiply_tile((format){__VA_ARGS__}, rows, c, *at);                                                  \
    }

// Tiles have `most` rows, or an even number below it.
#define HEIGHT(name, rows, most)                                                                             \
    [rows] = rows == (int)most || (rows < (int)most && rows % 2 == 0) ? matmul_##name##_##rows : NULL
#define TILES(name, ...)                                                                                     \
    TILE(name, 2, __VA_ARGS__)                                                                               \
    TILE(name, 3, __VA_ARGS__) TILE(name, 4, __VA_ARGS__) TILE(name, 6, __VA_ARGS__)
#define SHARED_TILES(name, most, ...)                                                                        \
    TILES(name, __VA_ARGS__)                                                                                 \
    static tile_kernel *const tiles_##name[] = {HEIGHT(name, 2, most), HEIGHT(name, 3, most),                \
                                                HEIGHT(name, 4, most), HEIGHT(name, 6, most)}

#define READERS(name, ...)                                                                                   \
    TILE(name, 1, __VA_ARGS__)                                                                               \
    static void unpack_##name(const chunk *c, int first, line_share share, buffer_slot *to) {                \
        unpack_chunk((format){__VA_ARGS__}, c, first, share, to);                                            \
    }
#define PACKED(name)                                                                                         \
    { unpack_##name, matmul_##name##_1 }

#define CODES(name, shared, bits, int8)                                                                      \
    READERS(name, bits, int8, true)                                                                          \
    READERS(any_##name, bits, int8, false)                                                                   \
    static const format_kernels name = {{PACKED(any_##name), PACKED(name)},                                  \
                                        {tiles_any_##shared, tiles_##shared}}

#define FLOATS(name, bits)                                                                                   \
    READERS(name, bits, false, true)                                                                         \
    static const format_kernels name = {{[true] = PACKED(name)}, {[true] = tiles_f32}}

// Once in the buffer, float16 is float32, and codes that meet floats are alike in any width.
SHARED_TILES(q4_int8, INT8_ROWS, 4, true, true);
SHARED_TILES(any_q4_int8, ANY_INT8_ROWS, 4, true, false);
SHARED_TILES(q8_int8, INT8_ROWS, 8, true, true);
SHARED_TILES(any_q8_int8, ANY_INT8_ROWS, 8, true, false);
SHARED_TILES(q8_float, TILE_ROWS, 8, false, true);
SHARED_TILES(any_q8_float, TILE_ROWS, 8, false, false);
SHARED_TILES(f32, TILE_ROWS, 32, false, true);
CODES(q4_int8, q4_int8, 4, true);
CODES(q8_int8, q8_int8, 8, true);
CODES(q4_float, q8_float, 4, false);
CODES(q8_float, q8_float, 8, false);
FLOATS(f16, 16);
FLOATS(f32, 32);

INLINE const format_kernels *kernels_for(const cpu_matrix *m) {
    if (!is_quantized(m)) return m->bits == 16 ? &f16 : &f32;
    if (m->int8_activations) return m->bits == 4 ? &q4_int8 : &q8_int8;
    return m->bits == 4 ? &q4_float : &q8_float;
}

INLINE bool is_usual(const cpu_matrix *m) { return group_size(m) == GROUP && !m->has_zeros; }

INLINE packed_kernels readers_for(const cpu_matrix *m) {
    return kernels_for(m)
        ->packed[!is_quantized(m) || (m->block == GROUP && !m->has_zeros && m->scale_bytes == 2)];
}

// ---- A call.

// The next `count` of a group's cache lines, or those that are left.
INLINE line_share take_lines(const chunk *c, int64_t *taken, int64_t count) {
    const int64_t first = *taken;
    *taken = min64(first + count, c->group_bytes / CACHE_LINE);
    return (line_share){c->groups.first * c->group_bytes + first * CACHE_LINE, *taken - first};
}

// Rather 4 and 4 than 6 and 2, and 2 and 2 than 3 and 1. So a tile of even height starts at an even row.
INLINE int64_t tile_height(int64_t left, int64_t most) {
    return left <= most ? left : left <= most + 2 && left % 4 == 0 ? left / 2 : most;
}

// An even number of rows, by a chunk. The first tiles share the prefetching with the unpacking, so that a few
// rows keep the memory busy all along.
static void multiply_shared(const cpu_matrix *m, const chunk *c, int64_t rows, const char *x, float *out) {
    tile_kernel *const *tile_of = kernels_for(m)->shared[is_usual(m)];
    const int64_t most = !m->int8_activations ? TILE_ROWS : is_usual(m) ? INT8_ROWS : ANY_INT8_ROWS;
    const int64_t lines = c->group_bytes / CACHE_LINE / TURNS, tiles = ceil_div(rows, most);
    const int64_t own = lines / (tiles + 1), share = ceil_div(lines - own, tiles);
    int64_t taken = 0;
    buffer_slot buffer[BUFFER_SLOTS];
    tile_place at = {.x = x, .buffer = buffer};
    for (int first = 0; first < TURNS * SHARED_VECTORS; first += SHARED_VECTORS) {
        readers_for(m).unpack(c, first, take_lines(c, &taken, own), buffer);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_height(rows - row, most);
            at.row = row, at.out = out + row * c->out_stride + first * LANES;
            at.share = take_lines(c, &taken, share);
            tile_of[height](c, &at);
        }
    }
}

// One row, or an even number.
static void multiply_rows(const cpu_matrix *m, const char *x, int64_t rows, span outputs, float *out,
                          int64_t stride) {
    const int64_t groups = group_count(m), size = group_size(m), each = pair_bytes(size, m->int8_activations);
    const int64_t panels = rows == 1 ? ROW_PANELS : SHARED_PANELS;
    const int64_t buffered = BUFFER_SLOTS / (WEIGHTS_SLOT + words_for(m->int8_activations, (int)size));
    const int64_t length = rows == 1 ? groups : ceil_div(groups, ceil_div(groups, buffered));
    chunk c = {
        .ahead = rows == 1 ? ROW_AHEAD_BYTES / group_bytes(m) : length,
        .group_bytes = group_bytes(m),
        .pair_stride = groups * each,
        .out_stride = stride,
        .group_size = (int)size,
        .scale_bytes = (int)m->scale_bytes,
        .block_shift = is_quantized(m) ? __builtin_ctzll((uint64_t)(m->block / size)) : 0,
        .has_zeros = m->has_zeros,
    };
    for (int64_t first = outputs.first; first < outputs.end; first += panels * PANEL, out += panels * PANEL) {
        for (int p = 0; p < panels; p++) {
            c.columns[p] = min64(p * PANEL, (outputs.end - 1 - first) & -PANEL);
            c.panels[p] = panel_at(m, (first + c.columns[p]) / PANEL);
            for (int64_t row = 0; row < rows; row++)
                memset(out + row * stride + c.columns[p], 0, PANEL * sizeof(float));
        }
        for (int64_t group = 0; group < groups; group += length) {
            c.groups = (span){group, min64(group + length, groups)};
            if (rows == 1)
                readers_for(m).one_row(&c, &(tile_place){.x = x + group * each, .out = out});
            else
                multiply_shared(m, &c, rows, x + group * each, out);
        }
    }
}

static void multiply(const cpu_matrix *m, const char *prepared, span rows, span outputs, float *out,
                     int64_t stride) {
    const int64_t pair = group_count(m) * pair_bytes(group_size(m), m->int8_activations);
    const int64_t count = rows.end - rows.first, even = count & -2;
    const char *x = prepared + rows.first / 2 * pair;
    if (even) multiply_rows(m, x, even, outputs, out, stride);
    if (even < count) multiply_rows(m, x + even / 2 * pair, 1, outputs, out + even * stride, stride);
}

static const struct matmul_kernels matmul = {ROW_PANELS, fit_float16, pack, dequantize, prepare, multiply, add_reads};
