// What attend.c, which cuts a call into tasks, shares with flash.h, which computes one.
#ifndef EDGEATTN_TASK_H
#define EDGEATTN_TASK_H

#include "cpu.h"

enum { BLOCK_KEYS = 256 }; // the most keys between two updates of the running softmax

// A piece of work for one thread, within one sequence.
typedef struct {
    const cpu_binding *binding;
    const ea_call *call;
    int64_t sequence, kv_head;
    bool in_place;    // it reads the caller's pages with no converting to slabs
    int64_t kv_heads; // 1, or in place, the neighbours that it reads together; `rows` counts for each
    int64_t first_query, first_appended; // the sequence's first rows in q, and in k and v
    int64_t first_row, rows;             // row r is query r / group, in head r % group of the group
    int64_t first_key, end_key;
    int64_t block_keys;
} task;

// The running softmax of one query row, in base 2.
typedef struct {
    float peak, total;
    float origin; // ALiBi's bias was lowered by this, to keep the scores that matter small
} softmax_state;

// What a task knows about one query row.
typedef struct {
    int32_t first_key, end_key; // causality and the window leave it these
    const char *mask;
    float slope;
    int32_t slope_origin;
    float step; // int8: the query is step * operands
    int32_t sum;
} query_row;

// A worker's scratch. With d and dv the padded dims, and n all the task's rows:
typedef struct {
    query_row *rows;       // [n]
    float *queries;        // [n][d]
    void *query_operands;  // [n][d], int8 caches only
    float *scores;         // [TILE_ROWS][BLOCK_KEYS], or in place [n][BLOCK_KEYS]
    void *weight_operands; // [TILE_ROWS][BLOCK_KEYS], int8 caches only
    char *slabs;           // one block of the caller's keys and values, as float32 slabs
    float *block_sums;     // [n][dv], in place only
    softmax_state *states; // [n]
    float *sums;           // [n][dv]: values, weighted but not yet divided by the total
} workspace;

struct attention_kernels {
    void (*append)(const task *);            // tokens first_key..end_key, all in one page
    void (*attend)(const task *, workspace); // leaves its result in `states` and `sums`
};

static inline int64_t group_of(const cpu_binding *binding) {
    return binding->heads / binding->pool->kv_heads;
}

typedef struct {
    int64_t query, head; // the query counts within its sequence
} row_place;

static inline int64_t all_rows(const task *t) { return t->kv_heads * t->rows; }

static inline row_place place_of(const task *t, int64_t row) {
    const int64_t group = group_of(t->binding), index = t->first_row + row % t->rows;
    return (row_place){index / group, (t->kv_head + row / t->rows) * group + index % group};
}

static inline float *output_of(const task *t, row_place place) {
    const int64_t row = (t->first_query + place.query) * t->binding->heads + place.head;
    return t->call->out + row * t->binding->pool->value_dim;
}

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
