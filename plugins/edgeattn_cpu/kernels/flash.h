// Flash attention for one task. An instruction set's file includes this last, and gets `attention`.
//
//   for each block of keys                 it stays in the nearest caches while the rows pass over it
//     for each tile of query rows          heads of a group are rows alike, so they share every load
//       scores = queries . keys
//       weights = 2^(scores - peak)        and the row's peak and total move on
//       sums = fade * sums + weights . values
//
// Decode is the same loop with one tile and small blocks, bound by memory instead of by the multiplier.
#include <float.h>

#include "task.h"
#include "rows.h"
#include "slab.h"
#include "mask.h"
#include "append.h"
#include "foreign.h"
#include "in_place.h"
#include "products.h"
#include "softmax.h"

// The workspace as row `row` sees it.
INLINE workspace from_row(workspace w, const cpu_pool *pool, int64_t row) {
    w.rows += row;
    w.queries += row * padded(pool->head_dim);
    w.query_operands =
        (operand *)w.query_operands + (pool->slab.type == INT8 ? row * padded(pool->head_dim) : 0);
    w.states += row;
    w.sums += row * padded(pool->value_dim);
    return w;
}

// Turns, scales and quantises one query, and finds which keys it sees.
static void start_row(const task *t, workspace at, int64_t query, int64_t head) {
    const cpu_binding *binding = t->binding;
    const cpu_pool *pool = binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    const int64_t dim = padded(pool->head_dim), token = t->first_query + query;
    const int64_t position = sequence->length - sequence->queries + query;

    load_turned_row(at.queries, row_at(t->call->q, token, head), pool->head_dim, &t->call->rotation, token);
    scale_row(at.queries, dim, (float)(binding->scale * LOG2_E));

    query_row row = {
        .first_key = (int32_t)first_visible(binding, sequence, position),
        .end_key = (int32_t)end_visible(binding, sequence, position),
        .mask = mask_row(t, query, head),
        .slope = binding->alibi ? binding->alibi[head] * (float)LOG2_E : 0,
    };
    row.slope_origin = row.slope > 0 ? row.end_key - 1 : row.first_key;
    if (pool->slab.type == INT8) {
        const quantised q = quantise(at.query_operands, at.queries, dim, reach_of_query(at.queries, dim),
                                     QUERY_STEPS, KEY_BIAS);
        row.step = q.step, row.sum = q.sum;
    }
    *at.rows = row;
    // A finite peak to start from keeps (-inf) - (-inf) out of the loop.
    *at.states = (softmax_state){-FLT_MAX, 0, row.slope * (float)(row.slope_origin - position)};
}

// Each slab lies on memory pages of its own. Asking for them together lets the table walks overlap.
INLINE void warm_tlb(const char *slab, int64_t size) {
    for (int64_t i = 0; i < size; i += 4096) prefetch(slab, i);
    prefetch(slab, size - 1);
}

// Points the block at the slabs of `keys`, after converting them if they are the caller's.
static void load_block(const task *t, char *scratch, block *b, range keys) {
    const cpu_pool *pool = t->binding->pool;
    const int64_t page_size = pool->slab.page_size;
    for (int64_t page = 0, first = b->first; first < keys.end; page++, first += page_size) {
        if (pool->foreign_keys.data) {
            const range part = {max64(first, keys.first), min64(first + page_size, keys.end)};
            b->slabs[page] = b->ahead[page] = scratch + page * pool->slab.bytes;
            convert(t, b->slabs[page], part);
        } else {
            b->slabs[page] = slab_of(t, first);
            if (first + 2 * t->block_keys < t->end_key)
                warm_tlb(slab_of(t, first + 2 * t->block_keys), pool->slab.bytes);
            b->ahead[page] =
                first + t->block_keys < t->end_key ? slab_of(t, first + t->block_keys) : b->slabs[page];
        }
    }
}

// The part of the block's `keys` that any row of the tile sees. What is wholly hidden is never computed.
static range seen_by_tile(const task *work, const tile *t, range keys) {
    const int64_t origin = t->block->first;
    range all = {keys.end, keys.first};
    for (int i = 0; i < t->rows; i++) {
        const query_row *row = &t->at.rows[i];
        range own = visible(row, t->block, keys);
        if (own.first >= all.first && own.end <= all.end) continue;
        if (row->mask) own = allowed_part(&work->call->mask, row->mask + origin * work->call->mask.key, own);
        if (own.first < own.end) all = (range){min64(all.first, own.first), max64(all.end, own.end)};
    }
    return all;
}

// Models pour attention on their first token, and a block's weights share one step. With 8 bits the first
// block is therefore short, so that fewer keys are rounded as coarsely as that token's weight demands.
INLINE int64_t block_end(const task *t, int64_t first) {
    const cpu_slab *shape = &t->binding->pool->slab;
    const bool coarse = OPERAND_BITS == 8 && shape->type == INT8;
    const int64_t start = first & -min64(shape->page_size, t->block_keys);
    return min64(start + (coarse && start == 0 ? shape->page_size : t->block_keys), t->end_key);
}

static void attend_block(const task *t, workspace w, block *b, range keys) {
    const cpu_pool *pool = t->binding->pool;
    // Tiles are as even as can be: eight rows are 4 + 4, not 6 + 2.
    const int64_t tile_rows = ceil_div(t->rows, ceil_div(t->rows, TILE_ROWS));
    for (int64_t row = 0; row < t->rows; row += tile_rows) {
        tile next;
        next.pool = pool, next.block = b;
        next.rows = (int)min64(tile_rows, t->rows - row), next.at = from_row(w, pool, row);
        next.keys = seen_by_tile(t, &next, (range){keys.first - b->first, keys.end - b->first});
        if (next.keys.first >= next.keys.end) continue;
        score(&next);
        softmax(t, &next);
        weigh_values(&next);
        if (row == 0 && t->rows > tile_rows) memcpy(b->ahead, b->slabs, sizeof b->ahead); // once is enough
    }
}

// The same steps over the caller's pages, but each takes all the rows before the next starts.
static void attend_in_place(const task *t, workspace w, block *b, range keys) {
    const cpu_pool *pool = t->binding->pool;
    b->slabs[0] = b->ahead[0] = NULL;
    tile next = {.pool = pool, .block = b, .rows = (int)all_rows(t), .at = w};
    next.keys = seen_by_tile(t, &next, (range){keys.first - b->first, keys.end - b->first});
    if (next.keys.first >= next.keys.end) return;
    keys = (range){b->first + next.keys.first, b->first + next.keys.end};

    keys_in_place(t, w, b->first, keys);
    for (int64_t row = 0; row < all_rows(t); row += TILE_ROWS) {
        next.rows = (int)min64(TILE_ROWS, all_rows(t) - row), next.at = from_row(w, pool, row);
        next.at.scores += row * BLOCK_KEYS;
        softmax(t, &next);
        for (int i = 0; i < next.rows; i++)
            scale_row(next.at.sums + i * pool->value_dim, pool->value_dim, next.fade[i]);
    }
    values_in_place(t, w, b->first, keys);
}

// No block comes before a task's first, to prefetch it. A decode cut up between threads has many such.
static void prefetch_first_block(const task *t) {
    const cpu_slab *shape = &t->binding->pool->slab;
    const int64_t end = min64(t->first_key + t->block_keys, t->end_key);
    for (int64_t key = t->first_key; key + shape->page_size <= end; key += shape->page_size) {
        const char *slab = slab_of(t, key);
        for (int64_t i = 0; i < shape->bytes; i += 64) prefetch(slab, i);
    }
}

static void attend(const task *t, workspace w) {
    const cpu_pool *pool = t->binding->pool;
    if (!pool->foreign_keys.data) prefetch_first_block(t);
    for (int64_t row = 0; row < all_rows(t); row++) {
        const row_place place = place_of(t, row);
        for (int64_t i = 0; i < pool->head_dim; i += 16)
            prefetch(row_at(t->call->q, t->first_query + place.query, place.head) + i, 0);
    }
    for (int64_t row = 0; row < all_rows(t); row++) {
        const row_place place = place_of(t, row);
        start_row(t, from_row(w, pool, row), place.query, place.head);
        for (int64_t i = 0; i < pool->value_dim; i += 16) prefetch(output_of(t, place) + i, 0);
    }
    memset(w.sums, 0, all_rows(t) * padded(pool->value_dim) * sizeof(float));

    block b;
    for (range keys = {t->first_key, t->first_key}; keys.end < t->end_key; keys.first = keys.end) {
        b.first = keys.first & -pool->slab.page_size;
        keys.end = block_end(t, keys.first);
        if (t->in_place) {
            attend_in_place(t, w, &b, keys);
        } else {
            load_block(t, w.slabs, &b, keys);
            attend_block(t, w, &b, keys);
        }
    }
}

static const struct attention_kernels attention = {append, attend};
