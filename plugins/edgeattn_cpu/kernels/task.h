// What attend.c, which cuts a call into tasks, shares with flash.h, which computes one.
//
// Over the pool's pages a row's output has the same bits, whichever task, tile and thread it falls to. For
// that, keys are cut at fixed positions in their sequence, and the pieces are merged in one order:
//
//   a block    has a softmax of its own, over at most 256 keys
//   a segment  is its blocks, merged from left to right
//   the row    is its segments, merged from left to right
//
// A block also ends where aged pages begin or end, so that it has one type.
//
// Threads share a row's keys by taking whole segments. Each segment's result then waits in scratch for its
// turn, so segments grow with their position: 16 of one block, and after them 8 for each doubling of the
// context. Sums of products are written with multiply_add, since a compiler may fuse differently in the
// code for each height of tile.
#ifndef EDGEATTN_TASK_H
#define EDGEATTN_TASK_H

#include "cpu.h"

enum {
    BLOCK_KEYS = 256,
    SEGMENTS_A_DOUBLING = 8,
    WIDENING_ROWS = 4 * TILE_ROWS, // from here on, a task may unpack aged slabs once, and not in each tile
};

typedef struct {
    int64_t first, end;
} range;

// A piece of work for one thread, within one sequence.
typedef struct task {
    const cpu_binding *binding;
    const ea_call *call;
    int64_t sequence, kv_head;
    bool in_place;    // it reads the caller's pages with no converting to slabs
    int64_t kv_heads; // 1, or in place, the neighbours that it reads together; `rows` counts for each
    int64_t first_query, first_appended; // the sequence's first rows in q, and in k and v
    int64_t first_row, rows;             // row r is query r / group, in head r % group of the group
    int64_t first_key, end_key;
    int64_t block_keys;    // BLOCK_KEYS, or fewer in the caller's pages
    bool appends;          // the new tokens among its keys are not in their pages yet
    char *segment_results; // if set, its segments are not merged, but left there as partials end to end
    // If set, takes the worker's next task already, so that its first pages can be prefetched. May give NULL.
    const struct task *(*look_ahead)(void *worker);
    void *worker;
    bool prefetched; // by the task before it
} task;

// The softmax of one query row over some keys, in base 2.
typedef struct {
    float peak, total;
} softmax_state;

// The result of a task's n rows over some keys.
typedef struct {
    softmax_state *states; // [n]
    float *sums;           // [n][padded value_dim]: values, weighted but not yet divided by the total
} partial;

// What a task knows about one query row.
typedef struct {
    int32_t first_key, end_key; // causality and the window leave it these
    const char *mask;
    float *out;
    int32_t head;
    float slope;
    int32_t slope_origin;
    float origin; // ALiBi's bias was lowered by this, to keep the scores that matter small
    float step;   // int8: the query is step * operands
    int32_t sum;
} query_row;

// A worker's scratch. With d and dv the padded dims, and n all the task's rows:
typedef struct {
    query_row *rows;       // [n]
    float *queries;        // [n][d]
    void *query_operands;  // [n][d], int8 caches only
    float *scores;         // [TILE_ROWS][BLOCK_KEYS], or in place [n][BLOCK_KEYS]
    void *weight_operands; // [TILE_ROWS][BLOCK_KEYS], int8 caches only
    char *slabs;           // one block: of the caller's pages as float32 slabs, or of aged ones as int8
    float *block_sums;     // [n][dv], in place only
    partial segment;       // the segment that is being summed
    partial result;
} workspace;

struct attention_kernels {
    void (*append)(const task *, range tokens); // all in one page
    void (*attend)(const task *, workspace);    // fills `rows`, and `result` or the task's `segment_results`
    void (*merge)(const cpu_pool *, int64_t rows, partial result, partial added);
    void (*write_output)(const task *, const query_row *, partial result);
    void (*age)(const cpu_pool *, char *slab, char *aged_slab);
};

static inline int64_t partial_bytes(const cpu_pool *pool, int64_t rows) {
    return round_up(rows * (int64_t)sizeof(softmax_state), 64) +
           rows * padded(pool->value_dim) * (int64_t)sizeof(float);
}

// One of several partials that lie end to end.
static inline partial partial_at(const cpu_pool *pool, int64_t rows, char *first, int64_t index) {
    char *start = first + index * partial_bytes(pool, rows);
    return (partial){(softmax_state *)start,
                     (float *)(start + round_up(rows * (int64_t)sizeof(softmax_state), 64))};
}

// The segment that holds this key. Under a window segments stop growing, so that it always holds several.
static inline range segment_of(const cpu_binding *binding, int64_t key) {
    const int64_t reach = binding->window ? min64(key, binding->window) : key;
    int64_t keys = BLOCK_KEYS;
    while (2 * keys * SEGMENTS_A_DOUBLING <= reach) keys *= 2;
    return (range){key & -keys, (key & -keys) + keys};
}

static inline int64_t group_of(const cpu_binding *binding) {
    return binding->heads / binding->pool->kv_heads;
}

static inline int64_t all_rows(const task *t) { return t->kv_heads * t->rows; }

// The first key that a query at this position may see, and the one after its last.
static inline int64_t first_visible(const cpu_binding *binding, const cpu_sequence *sequence,
                                    int64_t position) {
    return max64(sequence->start, binding->window ? position - binding->window + 1 : 0);
}

static inline int64_t end_visible(const cpu_binding *binding, const cpu_sequence *sequence,
                                  int64_t position) {
    return binding->causal ? max64(position + 1, 0) : sequence->length;
}

#endif
