// One call: cut into tasks, which workers take from a counter, since a phone's cores are unequal.
#include <math.h>
#include <stdatomic.h>

#include "task.h"
#include "threads.h"

enum {
    TASK_ROWS = 16 * TILE_ROWS,  // enough to pay for bringing a block of keys near
    FEWEST_ROWS = 4 * TILE_ROWS, // down to this, rows are shared between threads before keys are
    TASK_HEADS = 32,
    TASKS_A_THREAD = 6,    // so that the last to finish leaves little idle time
    SPLIT_KEYS = 256,      // the fewest keys worth a task of their own
    BALANCE_KEYS = 2048,   // likewise, once every thread has a part
    THREAD_WORK = 1 << 17, // the fewest multiply-adds worth waking a thread for
    THREAD_TOKENS = 256,   // likewise, in appended tokens times kv heads
    THREAD_SLABS = 16,     // likewise, in slabs that age
};

// How a step is cut. It follows from the plan alone, so the pool can size the scratch beforehand.
typedef struct {
    int64_t workers;
    int64_t task_rows, task_heads, block_keys;
    bool in_place;
    int64_t splits;    // parts into which each task's keys are cut, when rows alone give too few tasks
    int64_t row_tasks; // before that
    int64_t partials;  // the most that the parts of one row task leave to be merged
    bool tasks_append; // each page has one task that reads it, which first appends the page's new tokens
    int64_t worker_bytes, split_bytes; // scratch for each worker, and for each row task that is split
} schedule;

typedef struct {
    const cpu_binding *binding;
    const ea_call *call;
    schedule cut;
    atomic_llong next;
} job;

// The scratch of a row task that is split. Whoever finishes its last part merges them all.
typedef struct {
    atomic_llong unfinished;
    char padding[64 - sizeof(atomic_llong)];
    char partials[];
} split;

static void *carve(uintptr_t *scratch, int64_t bytes) {
    void *start = (void *)*scratch;
    *scratch += (uintptr_t)round_up(bytes, 64);
    return start;
}

static partial carve_partial(uintptr_t *scratch, const cpu_pool *pool, int64_t rows) {
    partial result;
    result.states = carve(scratch, rows * sizeof(softmax_state));
    result.sums = carve(scratch, rows * padded(pool->value_dim) * sizeof(float));
    return result;
}

static workspace carve_workspace(uintptr_t *scratch, const cpu_pool *pool, const schedule *cut) {
    const int64_t rows = cut->task_rows * cut->task_heads, dim = padded(pool->head_dim);
    const int64_t operand_bytes = pool->slab.type == INT8 ? sizeof(int16_t) : 0;
    const bool converts = pool->foreign_keys.data && !cut->in_place;
    const bool widens = pool->rotates && cut->task_rows >= WIDENING_ROWS;
    const int64_t slabs = converts || widens ? ceil_div(cut->block_keys, pool->slab.page_size) : 0;
    workspace w;
    w.rows = carve(scratch, rows * sizeof(query_row));
    w.queries = carve(scratch, rows * dim * sizeof(float));
    w.query_operands = carve(scratch, rows * dim * operand_bytes);
    w.scores = carve(scratch, (cut->in_place ? rows : min64(rows, TILE_ROWS)) * BLOCK_KEYS * sizeof(float));
    w.weight_operands = carve(scratch, min64(rows, TILE_ROWS) * BLOCK_KEYS * operand_bytes);
    w.slabs = carve(scratch, slabs * pool->slab.bytes);
    w.block_sums = carve(scratch, cut->in_place ? rows * pool->value_dim * sizeof(float) : 0);
    w.segment = carve_partial(scratch, pool, pool->foreign_keys.data ? 0 : rows);
    w.result = carve_partial(scratch, pool, rows);
    return w;
}

static int64_t row_tasks_of(const cpu_binding *binding, const cpu_sequence *sequence, const schedule *cut) {
    return ceil_div(sequence->queries * group_of(binding), cut->task_rows) * binding->pool->kv_heads /
           cut->task_heads;
}

// Whether the caller's tokens load as whole vectors, for too few rows to repay converting them. The narrower
// their type, the dearer it is to widen them again for each two rows.
static bool suits_in_place(const cpu_foreign *pages, int64_t dim, int64_t rows) {
    const int64_t size = element_bytes(pages->type);
    return pages->data && pages->channel == size && dim % PANEL == 0 && rows <= 4 * size;
}

static int64_t count_segments(const cpu_binding *binding, range keys) {
    int64_t count = 0;
    for (; keys.first < keys.end; count++) keys.first = segment_of(binding, keys.first).end;
    return count;
}

// Those that any of the sequence's queries sees.
static range keys_of(const cpu_binding *binding, const cpu_sequence *s) {
    return (range){first_visible(binding, s, s->length - s->queries), s->length};
}

// With too few row tasks for the workers, each is cut into parts by its keys.
static void plan_splits(const cpu_binding *binding, schedule *cut, int64_t most_parts) {
    const cpu_pool *pool = binding->pool;
    cut->splits = max64(1, min64(TASKS_A_THREAD * cut->workers / max64(cut->row_tasks, 1), most_parts));
    if (cut->splits > cut->workers) cut->splits -= cut->splits % cut->workers;
    if (cut->splits == 1) return;
    if (pool->foreign_keys.data)
        cut->partials = cut->splits;
    else
        for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++)
            cut->partials = max64(cut->partials, 1 + count_segments(binding, keys_of(binding, s)));
    cut->split_bytes =
        (int64_t)sizeof(split) + cut->partials * partial_bytes(pool, cut->task_rows * cut->task_heads);
}

static schedule plan(const cpu_binding *binding) {
    const cpu_pool *pool = binding->pool;
    const bool foreign = pool->foreign_keys.data;
    const int64_t group = group_of(binding);
    int64_t rows = 0, most_rows = 1, most_keys = 0;
    bool all_new = true; // each query is a new token, and each new token a query
    double work = 0;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++) {
        const int64_t keys = s->length - keys_of(binding, s).first;
        rows += s->queries * binding->heads;
        most_rows = max64(most_rows, s->queries * group);
        most_keys = max64(most_keys, keys);
        all_new &= s->queries == s->appended;
        work +=
            (double)s->queries * (double)keys * (double)(binding->heads * (pool->head_dim + pool->value_dim));
    }

    schedule cut = {.workers = (int64_t)fmin((double)pool->threads, 1 + work / THREAD_WORK)};
    const int64_t most_parts =
        cut.workers == 1 ? 1 : max64(min64(cut.workers, most_keys / SPLIT_KEYS), most_keys / BALANCE_KEYS);
    // The caller's keys are converted once per task, so those tasks are longer.
    cut.task_rows = min64(most_rows, foreign ? 4 * TASK_ROWS : TASK_ROWS);
    if (!foreign &&
        most_parts > 1) { // a split task keeps a result for each segment, so it should have few rows
        const int64_t share = rows / (TASKS_A_THREAD * cut.workers * TILE_ROWS) * TILE_ROWS;
        cut.task_rows = min64(cut.task_rows, max64(share, max64(FEWEST_ROWS, group)));
    }
    cut.tasks_append = all_new && most_rows == cut.task_rows;
    cut.in_place = suits_in_place(&pool->foreign_keys, pool->head_dim, most_rows) &&
                   suits_in_place(&pool->foreign_values, pool->value_dim, most_rows);
    // For few rows, a block that is converted should stay in the nearest caches.
    cut.block_keys = foreign && !cut.in_place && most_rows <= 2 * TILE_ROWS ? BLOCK_KEYS / 2 : BLOCK_KEYS;
    cut.task_heads = 1;
    // Where a token's heads lie side by side, a task takes them together, and so reads in order.
    if (cut.in_place && pool->foreign_keys.head < pool->foreign_keys.slot)
        for (cut.task_heads = TASK_HEADS; pool->kv_heads % cut.task_heads;) cut.task_heads--;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++)
        cut.row_tasks += row_tasks_of(binding, s, &cut);
    plan_splits(binding, &cut, most_parts);
    cut.workers = max64(1, min64(cut.workers, cut.row_tasks * cut.splits));

    uintptr_t worker_bytes = 0;
    carve_workspace(&worker_bytes, pool, &cut);
    cut.worker_bytes = (int64_t)worker_bytes;
    return cut;
}

static int64_t scratch_bytes(const schedule *cut) {
    return cut->workers * cut->worker_bytes + cut->row_tasks * cut->split_bytes;
}

static split *split_of(const job *j, int64_t row_task) {
    return (split *)(j->binding->pool->scratch + j->cut.workers * j->cut.worker_bytes +
                     row_task * j->cut.split_bytes);
}

// Tasks are numbered through the sequences, and each worker's numbers only rise. So it keeps its place.
typedef struct {
    task task;
    int64_t skipped; // tasks of earlier sequences
} walk;

typedef int64_t task_counter(const job *, const cpu_sequence *);

// Moves to the sequence of task `*index`, which then counts within it. NULL when there is no such task.
static const cpu_sequence *seek(const job *j, walk *w, task_counter *count, int64_t *index) {
    const cpu_pool *pool = j->binding->pool;
    for (task *t = &w->task; t->sequence < pool->sequence_count; t->sequence++) {
        const cpu_sequence *sequence = &pool->sequences[t->sequence];
        const int64_t tasks = count(j, sequence);
        if (*index < w->skipped + tasks) return *index -= w->skipped, sequence;
        w->skipped += tasks, t->first_query += sequence->queries, t->first_appended += sequence->appended;
    }
    return NULL;
}

static walk start_walk(const job *j) {
    return (walk){.task = {.binding = j->binding,
                           .call = j->call,
                           .in_place = j->cut.in_place,
                           .kv_heads = j->cut.task_heads,
                           .block_keys = j->cut.block_keys,
                           .appends = j->cut.tasks_append}};
}

static int64_t take(job *j) { return atomic_fetch_add_explicit(&j->next, 1, memory_order_relaxed); }

static int64_t count_appends(const job *j, const cpu_sequence *s) {
    const cpu_pool *pool = j->binding->pool;
    const int64_t pages =
        ceil_div(s->length, pool->slab.page_size) - (s->length - s->appended) / pool->slab.page_size;
    return s->appended ? pages * pool->kv_heads : 0;
}

static void append_worker(void *data, size_t number) {
    (void)number;
    job *j = data;
    const cpu_pool *pool = j->binding->pool;
    walk w = start_walk(j);
    const cpu_sequence *s;
    for (int64_t index = take(j); (s = seek(j, &w, count_appends, &index)); index = take(j)) {
        const int64_t past = s->length - s->appended, size = pool->slab.page_size;
        const int64_t page = past / size + index / pool->kv_heads;
        w.task.kv_head = index % pool->kv_heads;
        const range tokens = {max64(past, page * size), min64(s->length, (page + 1) * size)};
        pool->isa->attention->append(&w.task, tokens);
    }
}

static int64_t count_parts(const job *j, const cpu_sequence *s) {
    return row_tasks_of(j->binding, s, &j->cut) * j->cut.splits;
}

// The sequence's row task `index`, with all the keys that it sees. One kv head's tasks follow each other, so
// that its keys stay cached, and its last rows come first: under causality they are the longest.
static void find_rows(const job *j, task *t, const cpu_sequence *s, int64_t index) {
    const int64_t group = group_of(j->binding), rows = s->queries * group,
                  tasks = ceil_div(rows, j->cut.task_rows);
    t->kv_head = index / tasks * t->kv_heads;
    t->first_row = (tasks - 1 - index % tasks) * j->cut.task_rows;
    t->rows = min64(j->cut.task_rows, rows - t->first_row);
    const int64_t first_position = s->length - s->queries;
    t->first_key = first_visible(j->binding, s, first_position + t->first_row / group);
    t->end_key = end_visible(j->binding, s, first_position + (t->first_row + t->rows - 1) / group);
}

// Where a part of a task begins: its first key, and the first partial that it fills.
typedef struct {
    int64_t key, partial;
} boundary;

// Part 0 merges its segments as it goes, into partial 0. The others must leave a partial for each segment,
// except in the caller's pages, where the order of merging is free.
static boundary start_of_part(const task *t, int64_t part, int64_t parts) {
    const bool foreign = t->binding->pool->foreign_keys.data;
    const int64_t first = t->first_key, end = max64(t->end_key, first);
    if (part == 0) return (boundary){first, 0};
    int64_t key = end;
    if (part < parts) {
        const int64_t even = first + (end - first) * part / parts;
        const range segment =
            foreign ? (range){even & -MAX_PAGE, (even & -MAX_PAGE) + MAX_PAGE} : segment_of(t->binding, even);
        const range near = {max64(segment.first, first), min64(segment.end, end)};
        key = even - near.first < near.end - even ? near.first : near.end;
    }
    return (boundary){key, foreign ? part : 1 + count_segments(t->binding, (range){first, key})};
}

// One part of a row task.
typedef struct {
    task task;
    split *split;  // NULL if it is the only part
    int64_t first; // the partial that it fills first
    range waiting; // the partials that all the later parts fill
} part;

// Within a sequence all first parts come before all second ones. Parts are whole segments and so unequal, and
// this deals the long ones out evenly.
static bool take_part(job *j, walk *w, part *p) {
    const int64_t parts = j->cut.splits;
    int64_t index = take(j);
    const cpu_sequence *s = seek(j, w, count_parts, &index);
    if (!s) return false;
    p->task = w->task, p->split = NULL;
    if (parts == 1) return find_rows(j, &p->task, s, index), true;

    const int64_t tasks = row_tasks_of(j->binding, s, &j->cut);
    task *t = &p->task;
    find_rows(j, t, s, index % tasks);
    const boundary start = start_of_part(t, index / tasks, parts),
                   end = start_of_part(t, index / tasks + 1, parts);
    p->split = split_of(j, w->skipped / parts + index % tasks), p->first = start.partial;
    p->waiting = (range){start_of_part(t, 1, parts).partial, start_of_part(t, parts, parts).partial};
    t->first_key = start.key, t->end_key = end.key;
    return true;
}

static void attend_part(part *p, workspace w) {
    task *t = &p->task;
    const cpu_pool *pool = t->binding->pool;
    const struct attention_kernels *kernels = pool->isa->attention;
    const int64_t rows = all_rows(t);
    if (p->split && (p->first == 0 || pool->foreign_keys.data))
        w.result = partial_at(pool, rows, p->split->partials, p->first);
    else if (p->split)
        t->segment_results = p->split->partials + p->first * partial_bytes(pool, rows);
    kernels->attend(t, w);

    if (p->split) {
        if (atomic_fetch_sub_explicit(&p->split->unfinished, 1, memory_order_acq_rel) > 1) return;
        w.result = partial_at(pool, rows, p->split->partials, 0);
        for (int64_t index = p->waiting.first; index < p->waiting.end; index++)
            kernels->merge(pool, rows, w.result, partial_at(pool, rows, p->split->partials, index));
    }
    kernels->write_output(t, w.rows, w.result);
}

typedef struct {
    job *job;
    walk walk;
    bool looked, has_next;
    part next;
} worker;

// The last few parts are left for whoever is free first.
static const task *look_ahead(void *data) {
    worker *me = data;
    const schedule *cut = &me->job->cut;
    if (!me->looked) {
        const int64_t left =
            cut->row_tasks * cut->splits - atomic_load_explicit(&me->job->next, memory_order_relaxed);
        me->looked = true, me->has_next = left >= cut->workers && take_part(me->job, &me->walk, &me->next);
    }
    return me->has_next ? &me->next.task : NULL;
}

static void attend_worker(void *data, size_t number) {
    job *j = data;
    const cpu_pool *pool = j->binding->pool;
    uintptr_t scratch = (uintptr_t)(pool->scratch + (int64_t)number * j->cut.worker_bytes);
    const workspace own = carve_workspace(&scratch, pool, &j->cut);
    worker me = {.job = j, .walk = start_walk(j)};
    while (me.has_next || take_part(j, &me.walk, &me.next)) {
        part now = me.next;
        now.task.prefetched = me.has_next;
        if (now.task.rows <= 2 * TILE_ROWS) now.task.look_ahead = look_ahead, now.task.worker = &me;
        me.looked = me.has_next = false;
        attend_part(&now, own);
    }
}

static void run(job *j, ea_work *work, int64_t workers) {
    atomic_store(&j->next, 0);
    ea_parallel *parallel = j->call->parallel ? j->call->parallel : run_on_own_threads;
    if (workers > 1)
        parallel(j->call->parallel_context, work, j, (size_t)workers);
    else
        work(j, 0);
}

EA_EXPORT int64_t cpu_scratch_bytes(const cpu_binding *binding) {
    const schedule cut = plan(binding);
    return scratch_bytes(&cut);
}

typedef struct {
    const cpu_pool *pool;
    char *source, *target;
} ageing_page;

static void age_slab(void *data, size_t slab) {
    const ageing_page *page = data;
    const cpu_pool *pool = page->pool;
    pool->isa->attention->age(pool, page->source + (int64_t)slab * pool->slab.bytes,
                              page->target + (int64_t)slab * pool->aged_slab.bytes);
}

// AgeingPool.age, for one page of so many slabs.
EA_EXPORT void cpu_age(const cpu_pool *pool, char *source, char *target, int64_t slabs) {
    ageing_page page = {pool, source, target};
    run_tasks(min64(pool->threads, ceil_div(slabs, THREAD_SLABS)), age_slab, &page, slabs, (forecast){0});
}

// An ea_attend.
EA_EXPORT const char *cpu_attend(const void *argument, const ea_call *call) {
    const cpu_binding *binding = argument;
    const cpu_pool *pool = binding->pool;
    int64_t queries = 0, appended = 0;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++)
        queries += s->queries, appended += s->appended;
    if (queries != call->queries || appended != call->appended)
        return "the tensors do not have the step's tokens";
    if (call->rotation.cos &&
        ((appended && appended != queries) || 2 * call->rotation.pairs > pool->head_dim))
        return "the rotation does not fit the queries and keys";
    job j = {.binding = binding, .call = call, .cut = plan(binding)};
    if (scratch_bytes(&j.cut) > pool->scratch_bytes) return "the pool has not entered this step";

    if (appended && !j.cut.tasks_append)
        run(&j, append_worker, min64(pool->threads, 1 + appended * pool->kv_heads / THREAD_TOKENS));
    for (int64_t index = 0; j.cut.splits > 1 && index < j.cut.row_tasks; index++)
        atomic_init(&split_of(&j, index)->unfinished, j.cut.splits);
    run(&j, attend_worker, j.cut.workers);
    return NULL;
}
