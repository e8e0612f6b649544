// out = activations x weights, by stateless kernels on the caller's buffers. They are reached through
// `cpu_isa.matmul`, allocate nothing and check nothing. packing.py declares cpu_matrix for ctypes.
//
//   once          pack       a matrix's weights, into the order that the instruction set reads
//   each step     prepare    each row of activations
//                 multiply   some prepared rows by some outputs' weights
//
// matmul_multiply.h has the algorithm.
//
// On one instruction set, an output's bits depend only on its row of activations and its weights: not on the
// other rows, nor on how rows and outputs are cut into calls.
#ifndef EDGEATTN_MATMUL_H
#define EDGEATTN_MATMUL_H

#include "cpu.h"
#include "threads.h"

enum {
    GROUP = 32,          // the most inputs that are summed before a scale is applied
    MATMUL_ROWS = 12,    // a multiple of this many rows fills every set's register tiles,
    MATMUL_OUTPUTS = 64, // and so does a multiple of this many outputs
};

// A packed matrix. Its outputs lie in panels of 16, so that a vector has one output in each lane. Outputs are
// padded with zeros to whole panels, and inputs to whole groups.
//
//   floats   [panel][input][16 outputs]
//   codes    [panel][unit][16 outputs][4 bytes]   the low bits first; a unit has 8 bytes for i8mm
//   scales   [panel][block][16 outputs]           float16 or float32
//   zeros    [panel][block][16 outputs]           bytes, if `has_zeros`. Otherwise all are 2^(bits - 1)
//
//   weight = scale * (code - zero)
//
// Codes that an instruction wants signed have their top bit flipped.
//
// One row reads several panels at once, and memory is fastest in long streams. So each array has the panels
// dealt into that many streams. With two, their order is 0, 2, 4, ... and then 1, 3, 5, ...
typedef struct {
    int64_t inputs, outputs;
    int64_t bits;             // 4 and 8 are codes, 16 and 32 floats
    int64_t block;            // codes: the inputs that share a scale, a power of two from 16 up
    int64_t scale_bytes;      // codes: 2 or 4
    int64_t has_zeros;        // codes
    int64_t int8_activations; // codes: whether each group of activations is quantized to int8
    char *data;               // `packed_bytes`, aligned to 64: the floats, or codes, scales and zeros
} cpu_matrix;

// Some outputs' weights before packing, as edgeattn.program.weights.Rows.
typedef struct {
    const char *values;   // [output][input]
    int64_t stride;       // bytes from one output's values to the next's
    const float *scales;  // [output][block]
    const uint8_t *zeros; // [output][block]
} cpu_weights;

// Prepared activations. For each group, a row has these four floats, and then its activations, as int8 or as
// floats. Two rows take turns every eight bytes:
//
//   [pair of rows][group][byte / 8][2 rows][8 bytes]
enum {
    START,     // of the sum of codes times activations: it takes out the usual zero of 2^(bits - 1)
    MINUS_SUM, // of the activations: times a zero's distance from the usual one, it takes that out too
    SCALE,     // int8: the true sum is SCALE * the integers' sum + BIAS
    BIAS,
    TERMS,
};

typedef struct {
    int64_t first, end;
} span;

struct matmul_kernels {
    int64_t streams;

    // Whether float16 holds each of these exactly.
    bool (*fit_float16)(const float *scales, int64_t count);

    // `from` starts at outputs.first, a multiple of 16. So is outputs.end, unless it is the matrix's end.
    void (*pack)(const cpu_matrix *, const cpu_weights *from, span outputs);

    // One output's weights, as `inputs` floats: a row of a tied embedding.
    void (*dequantize)(const cpu_matrix *, int64_t output, float *to);

    // Makes `inputs` floats row `row` of `prepared`, which has `prepared_bytes` and is aligned to 64. Threads
    // may prepare different rows at once. The rows serve any matrix for which `prepares_alike`.
    void (*prepare)(const cpu_matrix *, const float *x, int64_t row, char *prepared);

    // Sets out[(row - rows.first) * stride + output - outputs.first]. rows.first is even, and outputs.first a
    // multiple of 16. It writes whole panels, so a row of `out` needs room up to padded(outputs.end).
    //
    // The rows of a call share the unpacking of its weights, so give it many: 96 or more, where there are.
    // It prefetches the outputs that follow, so let each thread go through adjacent ones.
    void (*multiply)(const cpu_matrix *, const char *prepared, span rows, span outputs, float *out,
                     int64_t stride);

    // Adds the arrays that `multiply` will read for these outputs, as far as there is room.
    void (*add_reads)(const cpu_matrix *, span outputs, upcoming_reads *);
};

static inline bool is_quantized(const cpu_matrix *m) { return m->bits <= 8; }
static inline int64_t group_size(const cpu_matrix *m) { return m->block == GROUP / 2 ? GROUP / 2 : GROUP; }
static inline int64_t group_count(const cpu_matrix *m) { return ceil_div(m->inputs, group_size(m)); }
static inline int64_t block_count(const cpu_matrix *m) { return ceil_div(m->inputs, m->block); }

// The bytes of a panel's floats or codes: in one group, and in all.
static inline int64_t group_bytes(const cpu_matrix *m) { return group_size(m) * PANEL * m->bits / 8; }
static inline int64_t panel_bytes(const cpu_matrix *m) { return group_count(m) * group_bytes(m); }

static inline int64_t packed_bytes(const cpu_matrix *m) {
    const int64_t per_block = m->scale_bytes + m->has_zeros;
    const int64_t beside = is_quantized(m) ? block_count(m) * PANEL * per_block : 0;
    return round_up(ceil_div(m->outputs, PANEL) * (panel_bytes(m) + beside), 64);
}

// The bytes of one group of a pair of prepared rows.
static inline int64_t pair_bytes(int64_t group_size, bool int8) {
    return 2 * (4 * TERMS + group_size * (int8 ? 1 : 4));
}

static inline int64_t prepared_bytes(const cpu_matrix *m, int64_t rows) {
    return round_up(ceil_div(rows, 2) * group_count(m) * pair_bytes(group_size(m), m->int8_activations), 64);
}

static inline bool prepares_alike(const cpu_matrix *a, const cpu_matrix *b) {
    return a->inputs == b->inputs && a->bits == b->bits && group_size(a) == group_size(b) &&
           a->int8_activations == b->int8_activations;
}

#endif
