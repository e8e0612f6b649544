// Flash attention for one task. An instruction set's file includes this last, and gets `attention`.
//
//   for each block of keys                 it stays in the nearest caches while the rows pass over it
//     for each tile of query rows          heads of a group are rows alike, so they share every load
//       scores = queries . keys
//       weights = 2^(scores - peak)        the block's own peak, so that it needs nothing of those before it
//       sums = fade * sums + gain * (weights . values)
//
// Decode is the same loop with one tile, bound by memory instead of by the multiplier.
#include <float.h>

#include "task.h"
#include "rows.h"
#include "slab.h"
#include "mask.h"
#include "hadamard.h"
#include "append.h"
#include "age.h"
#include "foreign.h"
#include "in_place.h"
#include "merge.h"
#include "flash_matmul.h"
#include "softmax.h"

INLINE partial partial_from(partial all, const cpu_pool *pool, int64_t row) {
    return (partial){all.states + row, all.sums + row * padded(pool->value_dim)};
}

// The workspace as row `row` sees it.
INLINE workspace from_row(workspace w, const cpu_pool *pool, int64_t row) {
    w.rows += row;
    w.queries += row * padded(pool->head_dim);
    w.query_operands =
        (operand *)w.query_operands + (pool->slab.type == INT8 ? row * padded(pool->head_dim) : 0);
    w.result = partial_from(w.result, pool, row);
    return w;
}

// Turns, smooths, rotates, scales and quantizes one query, and finds which keys it sees.
static void start_row(const task *t, workspace at, int64_t query, int64_t head) {
    const cpu_binding *binding = t->binding;
    const cpu_pool *pool = binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    const int64_t dim = padded(pool->head_dim), token = t->first_query + query;
    const int64_t position = sequence->length - sequence->queries + query;

    load_turned_row(at.queries, row_at(t->call->q, token, head), pool->head_dim, &t->call->rotation, token);
    const float *factors = smoothing_of(t);
    if (factors)
        for (int64_t i = 0; i < pool->head_dim; i++) at.queries[i] *= factors[i];
    if (pool->rotates) rotate(at.queries, pool->head_dim, false);
    scale_row(at.queries, dim, (float)(binding->scale * LOG2_E));

    query_row row = {
        .first_key = (int32_t)first_visible(binding, sequence, position),
        .end_key = (int32_t)end_visible(binding, sequence, position),
        .mask = mask_row(t, query, head),
        .out = t->call->out + (token * binding->heads + head) * pool->value_dim,
        .head = (int32_t)head,
        .slope = binding->alibi ? binding->alibi[head] * (float)LOG2_E : 0,
    };
    row.slope_origin = row.slope > 0 ? row.end_key - 1 : row.first_key;
    row.origin = row.slope * (float)(row.slope_origin - position);
    if (pool->slab.type == INT8) {
        const quantized q = quantize(at.query_operands, at.queries, dim, reach_of_query(at.queries, dim),
                                     QUERY_STEPS, KEY_BIAS || pool->aged_pages);
        row.step = q.step, row.sum = q.sum;
    }
    *at.rows = row;
    for (int64_t i = 0; i < pool->value_dim; i += 16) prefetch(row.out + i, 0);
}

static void start_rows(const task *t, workspace w) {
    const cpu_pool *pool = t->binding->pool;
    const int64_t group = group_of(t->binding);
    const int64_t first_query = t->first_row / group, first_member = t->first_row % group;
    // The first pass only asks for the queries, which another core has just written.
    UNROLLED_FOR (int pass = 0; pass < 2; pass++)
        for (int64_t kv_head = 0; kv_head < t->kv_heads; kv_head++)
            for (int64_t row = 0, query = first_query, member = first_member; row < t->rows; row++) {
                const int64_t head = (t->kv_head + kv_head) * group + member;
                if (pass == 0)
                    prefetch_token(FLOAT32, (const char *)row_at(t->call->q, t->first_query + query, head),
                                   pool->head_dim);
                else
                    start_row(t, from_row(w, pool, kv_head * t->rows + row), query, head);
                if (++member == group) member = 0, query++;
            }
}

// Each slab lies on memory pages of its own. Asking for them together lets the table walks overlap. Many
// walks hold up the reads behind them, though, so of a large slab only the first page is asked for.
INLINE void warm_tlb(const char *slab, int64_t size) {
    const int64_t end = size <= 3 * 4096 ? size : 1;
    for (int64_t i = 0; i < end; i += 4096) prefetch(slab, i);
}

// The slab to prefetch while that of `key` is read: a block later, which may be in the worker's next task.
INLINE char *slab_ahead(const task *t, int64_t key) {
    if (key + t->block_keys < t->end_key) return slab_of(t, key + t->block_keys);
    const task *next = t->look_ahead ? t->look_ahead(t->worker) : NULL;
    if (next) {
        const int64_t page = -t->binding->pool->slab.page_size;
        const int64_t last_block =
            max64(t->first_key & page, ((t->end_key - 1) & page) - page - t->block_keys);
        const int64_t theirs = (next->first_key & page) + key - last_block;
        if (theirs < next->end_key && next->first_key < next->end_key) return slab_of(next, theirs);
    }
    return slab_of(t, key);
}

// Points the block at the slabs of `keys`, after converting them if they are the caller's, or if they are
// aged and many tiles will read them.
static void load_block(const task *t, char *scratch, block *b, range keys) {
    const cpu_pool *pool = t->binding->pool;
    const int64_t page_size = pool->slab.page_size;
    const bool widens = WIDENS_CODES && b->shape->type == INT4 && t->rows >= WIDENING_ROWS;
    if (widens) b->shape = &pool->slab;
    for (int64_t page = 0, first = b->first; first < keys.end; page++, first += page_size) {
        if (pool->foreign_keys.data) {
            const range part = {max64(first, keys.first), min64(first + page_size, keys.end)};
            b->slabs[page] = b->ahead[page] = scratch + page * pool->slab.bytes;
            convert(t, b->slabs[page], part);
        } else if (widens) {
            b->slabs[page] = b->ahead[page] = scratch + page * pool->slab.bytes;
            widen_slab(pool, b->slabs[page], slab_of(t, first), slab_ahead(t, first));
        } else {
            b->slabs[page] = slab_of(t, first);
            if (first + 2 * t->block_keys < t->end_key)
                warm_tlb(slab_of(t, first + 2 * t->block_keys), b->shape->bytes);
            b->ahead[page] = slab_ahead(t, first);
        }
    }
}

// The block's `keys`, less those at either end that the row does not see.
INLINE range seen_by_row(const task *work, const query_row *row, const block *b, range keys) {
    const ea_mask *mask = &work->call->mask;
    keys = visible(row, b, keys);
    return row->mask ? allowed_part(mask, row->mask + b->first * mask->key, keys) : keys;
}

// The part of the block's `keys` that any row of the tile sees. What is wholly hidden is never computed.
static range seen_by_tile(const task *work, const tile *t, range keys) {
    range all = {keys.end, keys.first};
    for (int i = 0; i < t->rows && (all.first > keys.first || all.end < keys.end); i++) {
        const range own = seen_by_row(work, &t->at.rows[i], t->block, keys);
        if (own.first < own.end) all = (range){min64(all.first, own.first), max64(all.end, own.end)};
    }
    return all;
}

static bool values_are_finite(const tile *t, range keys) {
    const cpu_slab *shape = &t->pool->slab;
    const int64_t size = element_bytes(shape->type);
    bits largest = {0};
    for (int64_t key = keys.first; key < keys.end; key++) {
        const char *values = t->block->slabs[page_of(shape, key)] + shape->values_at;
        for (int64_t channel = 0; channel < t->pool->value_dim; channel += PANEL)
            UNROLLED_FOR (int j = 0; j < PANEL; j += LANES) {
                const char *from =
                    values + (channel * shape->page_size + (key & (shape->page_size - 1)) * PANEL + j) * size;
                const floats value = shape->type == FLOAT16 ? load_halves(from) : load_bytes(from);
                largest = max_bits(largest, (bits)value & 0x7fffffff);
            }
    }
    return isfinite(largest_magnitude(largest));
}

// A row gives a weight of 0 to the keys that only its neighbours see. But 0 times infinity is NaN.
static bool rows_can_share(const task *work, const tile *t) {
    if (t->pool->slab.type == INT8) return true;
    range common = t->keys;
    for (int i = 0; i < t->rows; i++) {
        const range own = seen_by_row(work, &t->at.rows[i], t->block, t->keys);
        common = (range){max64(common.first, own.first), min64(common.end, own.end)};
    }
    return values_are_finite(t, (range){t->keys.first, common.first}) &&
           values_are_finite(t, (range){common.end, t->keys.end});
}

// Models pour attention on their first token, and a block's weights share one step. With 8 bits the first
// page is therefore a block of its own, so that fewer keys are quantized as coarsely as that token's weight
// demands. Any block ends where its pages' type changes.
INLINE int64_t block_end(const task *t, int64_t key) {
    const cpu_slab *shape = &t->binding->pool->slab;
    const bool coarse = OPERAND_BITS == 8 && shape->type == INT8;
    const int64_t end =
        coarse && key < shape->page_size ? shape->page_size : (key & -t->block_keys) + t->block_keys;
    if (t->binding->pool->aged_pages)
        for (int64_t next = (key | (shape->page_size - 1)) + 1; next < min64(end, t->end_key);
             next += shape->page_size)
            if (shape_of(t, next) != shape_of(t, key)) return next;
    return end;
}

// Merges the block into `w.result`. A segment's first block clears that beforehand, and its last merges it on
// into `total`, if there is one: a tile at a time, while the tile's sums are in the nearest cache.
static void attend_block(const task *t, workspace w, block *b, range keys, bool clears,
                         const partial *total) {
    const cpu_pool *pool = t->binding->pool;
    // Tiles are as even as can be: eight rows are 4 + 4, not 6 + 2.
    const int64_t tile_rows =
        t->rows <= TILE_ROWS ? t->rows : ceil_div(t->rows, ceil_div(t->rows, TILE_ROWS));
    keys = (range){keys.first - b->first, keys.end - b->first};
    const bool aged = b->shape->type == INT4;
    tile next;
    next.pool = pool, next.block = b;
    for (int64_t row = 0; row < t->rows; row += next.rows) {
        next.rows = (int)min64(tile_rows, t->rows - row), next.at = from_row(w, pool, row);
        next.keys = seen_by_tile(t, &next, keys);
        if (next.keys.first < next.keys.end && !rows_can_share(t, &next))
            next.rows = 1, next.keys = seen_by_tile(t, &next, keys);
        if (clears) clear(pool, next.rows, next.at.result);
        if (next.keys.first < next.keys.end) {
            if (aged)
                score_aged(&next), softmax_aged(t, &next), weigh_values_aged(&next);
            else
                score(&next), softmax(t, &next), weigh_values(&next);
        }
        if (total) merge(pool, next.rows, partial_from(*total, pool, row), next.at.result);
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
            scale_row(next.at.result.sums + i * pool->value_dim, pool->value_dim, next.factors[i].fade);
    }
    values_in_place(t, w, b->first, keys);
}

// No block comes before a task's first, to prefetch it. A decode cut up between threads has many such.
static void prefetch_first_block(const task *t) {
    const cpu_slab *shape = &t->binding->pool->slab;
    const int64_t end = min64(t->first_key + t->block_keys, t->end_key);
    for (int64_t key = t->first_key; key + shape->page_size <= end; key += shape->page_size) {
        const char *slab = slab_of(t, key);
        for (int64_t i = 0, size = shape_of(t, key)->bytes; i < size; i += 64) prefetch(slab, i);
    }
}

// Appends the step's new tokens among `keys`, whose pages were prefetched a block ago.
static void append_new(const task *t, range keys) {
    const cpu_pool *pool = t->binding->pool;
    const cpu_sequence *sequence = &pool->sequences[t->sequence];
    for (int64_t first = max64(keys.first, sequence->length - sequence->appended), end; first < keys.end;
         first = end) {
        end = min64((first & -pool->slab.page_size) + pool->slab.page_size, keys.end);
        append(t, (range){first, end});
    }
}

// Sums the task's segment number `index`.
static void attend_segment(const task *t, workspace w, range segment, int64_t index) {
    const cpu_pool *pool = t->binding->pool;
    const partial total = w.result;
    // The first segment, or one of a single block, gives the same bits when summed straight into the total.
    const bool apart = !t->segment_results && index > 0 && block_end(t, segment.first) < segment.end;
    if (apart) w.result = w.segment;
    if (t->segment_results) w.result = partial_at(pool, t->rows, t->segment_results, index);

    block b;
    for (range keys = {segment.first, segment.first}; keys.end < segment.end; keys.first = keys.end) {
        b.first = keys.first & -pool->slab.page_size, b.shape = shape_of(t, keys.first);
        keys.end = min64(block_end(t, keys.first), segment.end);
        if (t->in_place) {
            attend_in_place(t, w, &b, keys);
        } else {
            load_block(t, w.slabs, &b, keys);
            if (t->appends) append_new(t, keys);
            const bool clears = (apart || t->segment_results) && keys.first == segment.first;
            attend_block(t, w, &b, keys, clears, apart && keys.end == segment.end ? &total : NULL);
        }
    }
}

static void attend(const task *t, workspace w) {
    const cpu_pool *pool = t->binding->pool;
    const bool foreign = pool->foreign_keys.data; // the caller's pages are all one segment
    if (!foreign && !t->prefetched) prefetch_first_block(t);
    start_rows(t, w);
    if (!t->segment_results) clear(pool, all_rows(t), w.result);

    range segment = {t->first_key, t->first_key};
    for (int64_t index = 0; segment.end < t->end_key; segment.first = segment.end, index++) {
        segment.end = foreign ? t->end_key : min64(segment_of(t->binding, segment.first).end, t->end_key);
        attend_segment(t, w, segment, index);
    }
}

static const struct attention_kernels attention = {append, attend, merge, write_output, age};
