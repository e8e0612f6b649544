// The matmul, written once and compiled once per instruction set. In each lane, for one output:
//
//   for each group of inputs, in order
//       sum = start + codes . activations      in integers or, input by input, in floats
//       total += sum * the block's scale
//
// Float weights go straight into the total, input by input.
//
// One row is bound by memory. It reads four vectors of outputs where they are packed, and unpacks them in
// registers. More rows are bound by arithmetic. For them two vectors of outputs are unpacked into a buffer,
// a chunk of inputs at a time, and tiles of up to six rows share it. `multiply_tile` does both.
#include "matmul.h"
#include "matmul_pack.h"
#include "matmul_prepare.h"

enum {
    ROW_VECTORS = 4,    // in the tile of one row
    SHARED_VECTORS = 2, // in a tile of more
    SHARED_PANELS = (SHARED_VECTORS + PANEL_VECTORS - 1) / PANEL_VECTORS,
    BUFFER_VECTORS = 20 * 1024 / sizeof(floats), // it stays in the first cache
    ROW_CHUNK_BYTES = 4096,                      // of a panel: how far ahead one row prefetches
    LINE = 64,
    TILE_LINES = 2, // that a tile prefetches for each group of a panel
};

// What is known when compiling.
typedef struct {
    int bits;
    bool int8;
    bool usual; // whole groups, no zeros and, where they are read packed, float16 scales
} format;

// A chunk of inputs, for a few adjacent panels. Past the last panel that is wanted, that one stands in.
typedef struct {
    const cpu_matrix *matrix;
    span groups;
    int block_shift; // from a group to its block
    packed_panel panels[ROW_VECTORS];
    int64_t columns[ROW_VECTORS]; // each panel's place in a row of `out`
    int64_t ahead;                // groups from this chunk to the next
    int64_t pair_stride, out_stride;
} chunk;

// ---- Reading packed weights: vector `j` of a chunk's outputs, at input `k` of a group.

INLINE int size_of_group(format f, const chunk *c) { return f.usual ? GROUP : (int)group_size(c->matrix); }

INLINE const char *packed_group(format f, const chunk *c, int64_t group, int j) {
    return c->panels[j / PANEL_VECTORS].values + group * size_of_group(f, c) * (PANEL * f.bits / 8);
}

// The unit with byte `byte` of each output's group.
INLINE const char *packed_unit(format f, const chunk *c, int64_t group, int j, int unit, int byte) {
    return packed_group(f, c, group, j) + (byte / unit * PANEL + j % PANEL_VECTORS * LANES) * unit;
}

INLINE ints read_codes(format f, const chunk *c, int64_t group, int j, int k, int part) {
    typedef uint8_t octets __attribute__((vector_size(4 * LANES)));
    const octets codes =
        (octets)load_bytes(packed_unit(f, c, group, j, UNIT, k * f.bits / 8) + part * sizeof(ints));
    return (ints)(f.bits == 8 ? codes : k / UNIT % 2 ? codes >> 4 : codes & 15);
}

INLINE floats read_floats(format f, const chunk *c, int64_t group, int j, int k) {
    const char *from = packed_unit(f, c, group, j, f.bits == 16 ? 2 : 4, k * f.bits / 8);
    if (f.bits > 8) return f.bits == 16 ? load_halves(from) : load_bytes(from);
    const bits word = (bits)load_bytes(from);
    const int place = k * f.bits % 32;
    return to_floats(
        (ints)(place == place_of_code(f.bits, k) ? word & ((1u << f.bits) - 1) << place : word >> place));
}

INLINE int64_t block_lane(const chunk *c, int64_t group, int j) {
    return (group >> c->block_shift) * PANEL + j % PANEL_VECTORS * LANES;
}

INLINE floats read_scales(format f, const chunk *c, int64_t group, int j) {
    const char *scales = c->panels[j / PANEL_VECTORS].scales;
    const int64_t at = block_lane(c, group, j);
    return f.usual || c->matrix->scale_bytes == 2 ? load_halves(scales + 2 * at)
                                                  : load_bytes(scales + 4 * at);
}

// How far the zeros are from the usual one.
INLINE floats read_zeros(format f, const chunk *c, int64_t group, int j) {
    const uint8_t *from = c->panels[j / PANEL_VECTORS].zeros + block_lane(c, group, j);
    ints zeros = {0};
    UNROLLED_FOR (int i = 0; i < LANES; i++) zeros[i] = from[i];
    return to_floats(zeros - (1 << (f.bits - 1)));
}

// What the next chunk will read in this group's place: its lines from `first_line` on, and its scales.
INLINE void prefetch_group(format f, const chunk *c, int64_t group, int panels, int first_line) {
    const int64_t next = block_lane(c, group + c->ahead, 0), lines = size_of_group(f, c) * f.bits / 32;
    UNROLLED_FOR (int p = 0; p < panels; p++) {
        for (int64_t line = first_line; line < lines; line++)
            prefetch(packed_group(f, c, group, p * PANEL_VECTORS), (c->ahead * lines + line) * LINE);
        if (f.bits > 8) continue;
        prefetch(c->panels[p].scales, next * (f.usual ? 2 : c->matrix->scale_bytes));
        if (!f.usual && c->matrix->has_zeros) prefetch(c->panels[p].zeros, next);
    }
}

// ---- The buffer of unpacked weights: [group][slot][vector].

enum { SCALES_SLOT, ZEROS_SLOT, WEIGHTS_SLOT };
typedef floats buffer_slot[SHARED_VECTORS];

INLINE int slots_a_group(bool int8) { return WEIGHTS_SLOT + (int8 ? GROUP / 4 : GROUP); }

// Vectors from `first` on.
INLINE void unpack_as(format f, const chunk *shared, int first, int first_line, buffer_slot *to) {
    const cpu_matrix m = *shared->matrix; // copies, which no store below can change
    chunk c = *shared;
    c.matrix = &m;
    if (SHARED_VECTORS * LANES < PANEL) {
        c.panels[0].values += first * LANES * unit_bytes(&m);
        c.panels[0].scales += first * LANES * m.scale_bytes, c.panels[0].zeros += first * LANES * m.has_zeros;
    }
    for (int64_t group = c.groups.first; group < c.groups.end; group++, to += slots_a_group(f.int8)) {
        prefetch_group(f, &c, group, SHARED_PANELS, first_line);
        UNROLLED_FOR (int j = 0; j < SHARED_VECTORS; j++) {
            if (f.bits <= 8) to[SCALES_SLOT][j] = read_scales(f, &c, group, j);
            if (f.bits <= 8 && m.has_zeros) to[ZEROS_SLOT][j] = read_zeros(f, &c, group, j);
        }
        UNROLLED_FOR (int k = 0; k < GROUP; k += 4) {
            if (k == GROUP / 2 && k == size_of_group(f, &c)) break;
            UNROLLED_FOR (int j = 0; j < SHARED_VECTORS; j++)
                if (f.int8)
                    to[WEIGHTS_SLOT + k / 4][j] =
                        (floats)read_codes(f, &c, group, j, k & -UNIT, k % UNIT / 4);
                else
                    UNROLLED_FOR (int i = k; i < k + 4; i++)
                        to[WEIGHTS_SLOT + i][j] = read_floats(f, &c, group, j, i);
        }
    }
}

// ---- A tile.

typedef struct {
    const char *x;        // its first pair of rows, at the chunk's first group
    float *out;           // its first row
    buffer_slot *weights; // more than one row
    int64_t line;         // more than one row: its share of prefetching starts here
} tile_place;

// One group of a tile.
typedef struct {
    int rows, vectors;
    const chunk *chunk;
    int64_t index;
    const char *x;
    buffer_slot *weights;
} tile_group;

typedef floats tile_floats[TILE_ROWS][ROW_VECTORS];

#define EACH_ROW UNROLLED_FOR (int i = 0; i < g.rows; i++)
#define EACH_VECTOR UNROLLED_FOR (int j = 0; j < g.vectors; j++)

INLINE const group_terms *pair_of(tile_group g, int row) {
    return (const group_terms *)(g.x + row / 2 * g.chunk->pair_stride);
}

INLINE const group_terms *terms_of(tile_group g, int row) { return pair_of(g, row) + row % 2; }

INLINE void sum_int8(format f, tile_group g, pair_sums sums[TILE_ROWS / 2][ROW_VECTORS]) {
    EACH_ROW EACH_VECTOR start_sum(f.bits, &sums[i / 2][j], i % 2, splat_word(&terms_of(g, i)->start));
    UNROLLED_FOR (int k = 0; k < GROUP; k += UNIT) {
        if (k == GROUP / 2 && k == size_of_group(f, g.chunk)) break;
        ints codes[ROW_VECTORS][UNIT / 4];
        EACH_VECTOR UNROLLED_FOR (int part = 0; part < UNIT / 4; part++) codes[j][part] =
            g.rows == 1 ? read_codes(f, g.chunk, g.index, j, k, part)
                        : (ints)g.weights[WEIGHTS_SLOT + k / 4 + part][j];
        EACH_ROW EACH_VECTOR add_products(f.bits, &sums[i / 2][j], i % 2, codes[j],
                                          (const int8_t *)(pair_of(g, i) + 2), k);
    }
}

INLINE void sum_floats(format f, tile_group g, tile_floats sums) {
    const int size = size_of_group(f, g.chunk);
    _Pragma("GCC unroll 1") for (int first = 0; first < size; first += 8)
        UNROLLED_FOR (int i8 = 0; i8 < 8; i8++) {
        const int k = (first & -8) + i8;
        floats weights[ROW_VECTORS];
        EACH_VECTOR weights[j] =
            g.rows == 1 ? read_floats(f, g.chunk, g.index, j, k) : g.weights[WEIGHTS_SLOT + k][j];
        EACH_ROW {
            const float x = ((const float *)(pair_of(g, i) + 2))[i % 2 * size + k];
            EACH_VECTOR sums[i][j] = multiply_add(weights[j], splat(x), sums[i][j]);
        }
    }
}

// Adds a group's sum, with its zeros taken out and its scales applied.
INLINE floats add_group(format f, tile_group g, int row, int j, floats sum, floats total) {
    const group_terms *terms = terms_of(g, row);
    if (!f.usual && g.chunk->matrix->has_zeros) {
        const floats zeros = g.rows == 1 ? read_zeros(f, g.chunk, g.index, j) : g.weights[ZEROS_SLOT][j];
        sum = multiply_add(zeros, splat(terms->minus_sum), sum);
    }
    if (f.int8)
        sum = FOLDS_BIAS ? multiply_add(sum, splat(terms->scale), splat(terms->bias))
                         : (sum - ROUNDER) * terms->scale;
    return multiply_add(sum, g.rows == 1 ? read_scales(f, g.chunk, g.index, j) : g.weights[SCALES_SLOT][j],
                        total);
}

INLINE float *total_at(const chunk *c, float *out, int row, int j) {
    return out + row * c->out_stride + (j < PANEL_VECTORS ? 0 : c->columns[j / PANEL_VECTORS]) +
           j % PANEL_VECTORS * LANES;
}

// Adds a chunk's share to a tile of `out`.
INLINE void multiply_tile(format f, int rows, const chunk *c, tile_place at) {
    tile_group g = {rows, rows == 1 ? ROW_VECTORS : SHARED_VECTORS, c, c->groups.first, at.x, at.weights};
    const bool in_registers = rows < 4 || f.bits > 8 || (f.int8 && ROOM_FOR_TOTALS);
    const int64_t step = group_bytes(c->matrix), ahead = c->ahead * step + at.line * LINE;
    tile_floats totals, sums;
    if (in_registers) EACH_ROW EACH_VECTOR totals[i][j] = load(total_at(c, at.out, i, j));

    for (const int64_t end = c->groups.end; g.index < end; g.index++) {
        if (rows == 1)
            prefetch_group(f, c, g.index, ROW_VECTORS / PANEL_VECTORS, 0);
        else
            UNROLLED_FOR (int line = 0; line < SHARED_PANELS * TILE_LINES; line++)
                prefetch(c->panels[line / TILE_LINES].values,
                         ahead + g.index * step + line % TILE_LINES * LINE);

        pair_sums whole[TILE_ROWS / 2][ROW_VECTORS];
        if (f.int8) {
            sum_int8(f, g, whole);
        } else if (f.bits <= 8) {
            EACH_ROW EACH_VECTOR sums[i][j] = splat(terms_of(g, i)->start);
            sum_floats(f, g, sums);
        } else {
            sum_floats(f, g, totals);
        }
        if (f.bits <= 8) EACH_ROW {
                EACH_VECTOR {
                    if (f.int8)
                        sums[i][j] = (floats)finish_sum(f.bits, &whole[i / 2][j], i % 2,
                                                        splat_word(&terms_of(g, i)->start));
                    const floats total = in_registers ? totals[i][j] : load(total_at(c, at.out, i, j));
                    totals[i][j] = add_group(f, g, i, j, sums[i][j], total);
                }
                if (!in_registers) EACH_VECTOR store(total_at(c, at.out, i, j), totals[i][j]);
            }
        g.x += pair_bytes(size_of_group(f, c), f.int8);
        if (rows > 1) g.weights += slots_a_group(f.int8);
    }
    if (in_registers) EACH_ROW EACH_VECTOR store(total_at(c, at.out, i, j), totals[i][j]);
}

// ---- Sums stay in registers only if the format and the number of rows are known when compiling.

typedef void tile_kernel(const chunk *, const tile_place *);

typedef struct {
    void (*unpack)(const chunk *, int first, int first_line, buffer_slot *to);
    tile_kernel *tiles[2][4]; // [usual][rows / 2]
} format_kernels;

#define TILE(name, rows, ...)                                                                                \
    static void name##_##rows(const chunk *c, const tile_place *at) {                                        \
        multiply_tile((format){__VA_ARGS__}, rows, c, *at);                                                  \
    }
#define SHARED_TILES(name, ...)                                                                              \
    TILE(name, 2, __VA_ARGS__) TILE(name, 4, __VA_ARGS__) TILE(name, 6, __VA_ARGS__)
#define FORMAT(name, shared, bits, int8)                                                                     \
    TILE(matmul_##name, 1, bits, int8, true)                                                                 \
    TILE(matmul_any_##name, 1, bits, int8, bits > 8)                                                         \
    static void unpack_##name(const chunk *c, int first, int first_line, buffer_slot *to) {                  \
        unpack_as((format){bits, int8, false}, c, first, first_line, to);                                    \
    }                                                                                                        \
    static const format_kernels name = {                                                                     \
        unpack_##name,                                                                                       \
        {{matmul_any_##name##_1, matmul_any_##shared##_2, matmul_any_##shared##_4, matmul_any_##shared##_6}, \
         {matmul_##name##_1, matmul_##shared##_2, matmul_##shared##_4, matmul_##shared##_6}}};

SHARED_TILES(matmul_q4_int8, 4, true, true)
SHARED_TILES(matmul_any_q4_int8, 4, true, false)
SHARED_TILES(matmul_q8_int8, 8, true, true)
SHARED_TILES(matmul_any_q8_int8, 8, true, false)
SHARED_TILES(matmul_q8_float, 8, false, true)
SHARED_TILES(matmul_any_q8_float, 8, false, false)
SHARED_TILES(matmul_f32, 32, false, true)
#define matmul_any_f32_2 matmul_f32_2
#define matmul_any_f32_4 matmul_f32_4
#define matmul_any_f32_6 matmul_f32_6
FORMAT(q4_int8, q4_int8, 4, true)
FORMAT(q8_int8, q8_int8, 8, true)
FORMAT(q4_float, q8_float, 4, false)
FORMAT(q8_float, q8_float, 8, false)
FORMAT(f16, f32, 16, false)
FORMAT(f32, f32, 32, false)

INLINE const format_kernels *kernels_for(const cpu_matrix *m) {
    if (!is_quantized(m)) return m->bits == 16 ? &f16 : &f32;
    if (m->int8_activations) return m->bits == 4 ? &q4_int8 : &q8_int8;
    return m->bits == 4 ? &q4_float : &q8_float;
}

// ---- A call.

// Rows in pairs, by a chunk. The tiles prefetch the next chunk, and what they leave, the unpacking does.
static void multiply_shared(const chunk *c, int64_t rows, const char *x, float *out) {
    const cpu_matrix *m = c->matrix;
    const format_kernels *kernels = kernels_for(m);
    tile_kernel *const *tiles = kernels->tiles[group_size(m) == GROUP && !m->has_zeros];
    enum { TURNS = SHARED_PANELS * PANEL_VECTORS / SHARED_VECTORS };
    const int64_t lines = group_bytes(m) / LINE,
                  by_tiles = min64(lines, TURNS * TILE_LINES * ceil_div(rows, TILE_ROWS));
    buffer_slot buffer[BUFFER_VECTORS / SHARED_VECTORS];
    tile_place at = {.weights = buffer};
    for (int first = 0; first < TURNS * SHARED_VECTORS; first += SHARED_VECTORS) {
        kernels->unpack(c, first, (int)(first ? lines : by_tiles), buffer);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = rows - row == 8 ? 4 : min64(rows - row, TILE_ROWS);
            at.x = x + row / 2 * c->pair_stride, at.out = out + row * c->out_stride + first * LANES;
            tiles[height / 2](c, &at);
            at.line = min64(at.line + TILE_LINES, lines - TILE_LINES);
        }
    }
}

// One row, or an even number.
static void multiply_rows(const cpu_matrix *m, const char *x, int64_t rows, span outputs, float *out,
                          int64_t stride) {
    const int64_t groups = group_count(m), each = pair_bytes(group_size(m), m->int8_activations);
    const int64_t panels = rows == 1 ? ROW_VECTORS / PANEL_VECTORS : SHARED_PANELS;
    const int64_t most = rows == 1 ? ROW_CHUNK_BYTES / group_bytes(m)
                                   : BUFFER_VECTORS / SHARED_VECTORS / slots_a_group(m->int8_activations);
    const int64_t length = ceil_div(groups, ceil_div(groups, most));
    const bool usual = group_size(m) == GROUP && !m->has_zeros && m->scale_bytes != 4;
    chunk c = {.matrix = m, .pair_stride = groups * each, .out_stride = stride};
    c.block_shift = is_quantized(m) ? __builtin_ctzll((uint64_t)(m->block / group_size(m))) : 0;

    for (int64_t first = outputs.first; first < outputs.end; first += panels * PANEL, out += panels * PANEL) {
        for (int p = 0; p < panels; p++) {
            c.columns[p] = min64(p * PANEL, (outputs.end - 1 - first) & -PANEL);
            c.panels[p] = panel_at(m, (first + c.columns[p]) / PANEL);
            for (int64_t row = 0; row < rows; row++)
                memset(out + row * stride + c.columns[p], 0, PANEL * sizeof(float));
        }
        for (int64_t group = 0; group < groups; group += length) {
            c.groups = (span){group, min64(group + length, groups)};
            c.ahead = c.groups.end < groups ? length : panels * groups - group;
            if (rows == 1)
                kernels_for(m)->tiles[usual][0](&c, &(tile_place){.x = x + group * each, .out = out});
            else
                multiply_shared(&c, rows, x + group * each, out);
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

static const struct matmul_kernels matmul = {fit_float16, pack, dequantize, prepare, multiply};
