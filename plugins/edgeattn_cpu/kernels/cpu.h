// What the CPU backend's parts share. library.py declares the cpu_* structs for ctypes.
//
//   attend.c     cuts a call into tasks, and hands them to threads
//   isa/*.c      one instruction set each: a few primitives and the integer microkernels, then flash.h
//   flash.h      the algorithm, written once and compiled once per instruction set
//
// Nothing here allocates: pages and scratch come from the pool.
#ifndef EDGEATTN_CPU_H
#define EDGEATTN_CPU_H

#include <stdbool.h>

#include "native.h"

enum {
    MAX_DIM = 512,
    PANEL = 16,    // columns that lie together in memory; dims are padded to a multiple
    TILE_ROWS = 6, // query rows that share each load of a key or a value
    MAX_PAGE = 64,
};

typedef enum { INT8, FLOAT16, FLOAT32, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, INT4 } element_type;

// A slab is one kv head of one layer of one page. Both matmuls read it the same way: as panels of 16
// columns, in which the `depth` elements that one instruction sums are adjacent (1 for floats).
//
//   keys     [token / 16][channel / depth][16 tokens][depth]
//   values   [channel / 16][token / depth][16 channels][depth]
//   int8 only, as floats: key scales, key weights and value scales [token], then the key offset [channel]
//
//   key = key scale * keys + key weight * key offset      (edgeattn/plugin/records.py says why)
//
// An aged slab is an int8 one at half the size. Its floats are bfloat16, and each two groups of [16][depth]
// share their bytes, the first in the low bits. A code counts as 2 * code - 15.
typedef struct {
    int64_t type, page_size;
    int64_t values_at, floats_at, bytes;
} cpu_slab;

// One sequence's part in a step, as SequencePlan.
typedef struct {
    int64_t queries, appended, length, start;
    const int32_t *pages;
} cpu_sequence;

// Keys or values in the caller's array (pages, page_size, kv_heads, dim). Strides count bytes.
typedef struct {
    const char *data; // NULL when the pool holds them
    int64_t type, page_size;
    int64_t page, slot, head, channel;
    const int32_t *table; // (sequences, table_width)
    int64_t table_width;
    const float *descale; // (sequences, kv_heads)
} cpu_foreign;

typedef struct cpu_isa cpu_isa;

typedef struct {
    const cpu_isa *isa;
    int64_t threads, kv_heads, head_dim, value_dim;
    int64_t rotates; // its tokens are held after hadamard.h's rotation
    cpu_slab slab, aged_slab;
    char *const *pages, *const *aged_pages; // each [layer][kv head] slabs. A table lists aged page n as ~n
    const cpu_sequence *sequences;
    int64_t sequence_count;
    char *scratch;
    int64_t scratch_bytes;
    cpu_foreign foreign_keys, foreign_values;
} cpu_pool;

// One layer under one AttentionSpec. A window or softcap of 0 is none.
typedef struct {
    const cpu_pool *pool;
    int64_t layer, heads, causal, window;
    double scale, softcap, output_scale;
    const float *alibi, *sinks;
    const float *smoothing;                      // (sequences, layers, kv_heads, head_dim), or NULL
    int64_t smoothing_sequence, smoothing_layer; // its strides in floats; 0 broadcasts
} cpu_binding;

struct cpu_isa {
    const char *name;
    int64_t depth;
    int64_t key_bias, value_bias; // added to int8 bytes, where the instruction wants them unsigned
    const struct attention_kernels *attention;     // task.h
    const struct matmul_kernels *matmul;           // matmul.h
    const struct elementwise_kernels *elementwise; // program.h
    const struct recurrent_kernels *recurrent;     // program.h
};

#define LOG2_E 1.4426950408889634

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t padded(int64_t dim) { return (dim + PANEL - 1) & -PANEL; }

static inline int64_t element_bytes(element_type type) {
    return type == FLOAT32 ? 4 : type == FLOAT16 || type == BFLOAT16 ? 2 : 1;
}

static inline int64_t bytes_of(element_type type, int64_t count) {
    return type == INT4 ? count >> 1 : count * element_bytes(type);
}

static inline bool has_scales(element_type type) { return type == INT8 || type == INT4; }

void run_on_own_threads(void *unused, ea_work *work, void *data, size_t workers);

#endif
