// One call: cut into tasks, which workers take from a counter, since a phone's cores are unequal.
#include <math.h>
#include <stdatomic.h>

#include "task.h"

enum {
    TASK_ROWS = 16 * TILE_ROWS, // enough to pay for bringing a block of keys near
    TASK_HEADS = 32,
    TASKS_A_THREAD = 6,    // so that the last to finish leaves little idle time
    SPLIT_KEYS = 256,      // the fewest keys worth a task of their own
    BALANCE_KEYS = 2048,   // likewise, once every thread has a part
    THREAD_WORK = 1 << 17, // the fewest multiply-adds worth waking a thread for
    THREAD_TOKENS = 256,   // likewise, in appended tokens times kv heads
};

// How a step is cut. It follows from the plan alone, so the pool can size the scratch beforehand.
typedef struct {
    int64_t workers;
    int64_t task_rows, task_heads, block_keys;
    bool in_place;
    int64_t splits;    // parts into which each task's keys are cut, when rows alone give too few tasks
    int64_t row_tasks; // before that
    int64_t worker_bytes, split_bytes;
} schedule;

typedef struct {
    const cpu_binding *binding;
    const ea_call *call;
    schedule cut;
    atomic_llong next;
} job;

static void *carve(uintptr_t *scratch, int64_t bytes) {
    void *start = (void *)*scratch;
    *scratch += (uintptr_t)round_up(bytes, 64);
    return start;
}

static void carve_results(workspace *w, uintptr_t *scratch, const cpu_pool *pool, int64_t rows) {
    w->states = carve(scratch, rows * sizeof(softmax_state));
    w->sums = carve(scratch, rows * padded(pool->value_dim) * sizeof(float));
}

static workspace carve_workspace(uintptr_t *scratch, const cpu_pool *pool, const schedule *cut) {
    const int64_t rows = cut->task_rows * cut->task_heads, dim = padded(pool->head_dim);
    const int64_t operand_bytes = pool->slab.type == INT8 ? sizeof(int16_t) : 0;
    const bool converts = pool->foreign_keys.data && !cut->in_place;
    const int64_t slabs = converts ? ceil_div(cut->block_keys, pool->slab.page_size) : 0;
    workspace w;
    w.rows = carve(scratch, rows * sizeof(query_row));
    w.queries = carve(scratch, rows * dim * sizeof(float));
    w.query_operands = carve(scratch, rows * dim * operand_bytes);
    w.scores = carve(scratch, (cut->in_place ? rows : min64(rows, TILE_ROWS)) * BLOCK_KEYS * sizeof(float));
    w.weight_operands = carve(scratch, min64(rows, TILE_ROWS) * BLOCK_KEYS * operand_bytes);
    w.slabs = carve(scratch, slabs * pool->slab.bytes);
    w.block_sums = carve(scratch, cut->in_place ? rows * pool->value_dim * sizeof(float) : 0);
    carve_results(&w, scratch, pool, rows);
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

static schedule plan(const cpu_binding *binding) {
    const cpu_pool *pool = binding->pool;
    int64_t most_rows = 1, most_keys = 0;
    double work = 0;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++) {
        const int64_t keys = s->length - first_visible(binding, s, s->length - s->queries);
        most_rows = max64(most_rows, s->queries * group_of(binding));
        most_keys = max64(most_keys, keys);
        work +=
            (double)s->queries * (double)keys * (double)(binding->heads * (pool->head_dim + pool->value_dim));
    }

    schedule cut = {.workers = (int64_t)fmin((double)pool->threads, 1 + work / THREAD_WORK), .splits = 1};
    // The caller's keys are converted once per task, so those tasks are longer.
    cut.task_rows = min64(most_rows, pool->foreign_keys.data ? 4 * TASK_ROWS : TASK_ROWS);
    cut.in_place = suits_in_place(&pool->foreign_keys, pool->head_dim, most_rows) &&
                   suits_in_place(&pool->foreign_values, pool->value_dim, most_rows);
    cut.block_keys = most_rows > 2 * TILE_ROWS || cut.in_place ? BLOCK_KEYS : BLOCK_KEYS / 2;
    cut.task_heads = 1;
    // Where a token's heads lie side by side, a task takes them together, and so reads in order.
    if (cut.in_place && pool->foreign_keys.head < pool->foreign_keys.slot)
        for (cut.task_heads = TASK_HEADS; pool->kv_heads % cut.task_heads;) cut.task_heads--;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++)
        cut.row_tasks += row_tasks_of(binding, s, &cut);
    if (cut.workers > 1 && cut.row_tasks) {
        const int64_t worth = max64(min64(cut.workers, most_keys / SPLIT_KEYS), most_keys / BALANCE_KEYS);
        cut.splits = max64(1, min64(TASKS_A_THREAD * cut.workers / cut.row_tasks, worth));
        if (cut.splits > cut.workers) cut.splits -= cut.splits % cut.workers;
    }
    cut.workers = max64(1, min64(cut.workers, cut.row_tasks * cut.splits));

    uintptr_t worker_bytes = 0, split_bytes = 0;
    workspace sized = carve_workspace(&worker_bytes, pool, &cut);
    if (cut.splits > 1) carve_results(&sized, &split_bytes, pool, cut.task_rows * cut.task_heads);
    cut.worker_bytes = (int64_t)worker_bytes, cut.split_bytes = (int64_t)split_bytes;
    return cut;
}

static int64_t scratch_bytes(const schedule *cut) {
    return cut->workers * cut->worker_bytes + cut->row_tasks * cut->splits * cut->split_bytes;
}

// Where split task `index` leaves its result.
static workspace split_results(const job *j, workspace w, int64_t index) {
    const cpu_pool *pool = j->binding->pool;
    uintptr_t at =
        (uintptr_t)(pool->scratch + j->cut.workers * j->cut.worker_bytes + index * j->cut.split_bytes);
    carve_results(&w, &at, pool, j->cut.task_rows * j->cut.task_heads);
    return w;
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
                           .block_keys = j->cut.block_keys}};
}

static int64_t take(job *j) { return atomic_fetch_add_explicit(&j->next, 1, memory_order_relaxed); }

static int64_t count_appends(const job *j, const cpu_sequence *s) {
    const cpu_pool *pool = j->binding->pool;
    const int64_t pages =
        ceil_div(s->length, pool->slab.page_size) - (s->length - s->appended) / pool->slab.page_size;
    return s->appended ? pages * pool->kv_heads : 0;
}

static void append_worker(void *data, size_t worker) {
    (void)worker;
    job *j = data;
    const cpu_pool *pool = j->binding->pool;
    walk w = start_walk(j);
    const cpu_sequence *s;
    for (int64_t index = take(j); (s = seek(j, &w, count_appends, &index)); index = take(j)) {
        const int64_t past = s->length - s->appended, size = pool->slab.page_size;
        const int64_t page = past / size + index / pool->kv_heads;
        w.task.kv_head = index % pool->kv_heads;
        w.task.first_key = max64(past, page * size), w.task.end_key = min64(s->length, (page + 1) * size);
        pool->isa->attention->append(&w.task);
    }
}

static int64_t count_row_tasks(const job *j, const cpu_sequence *s) {
    return row_tasks_of(j->binding, s, &j->cut);
}

// Row task `index`, with all the keys that it sees. One kv head's tasks follow each other, so that its keys
// stay cached, and its last rows come first: under causality they are the longest.
static bool find_rows(const job *j, walk *w, int64_t index) {
    const cpu_sequence *s = seek(j, w, count_row_tasks, &index);
    if (!s) return false;
    task *t = &w->task;
    const int64_t group = group_of(j->binding), rows = s->queries * group,
                  parts = ceil_div(rows, j->cut.task_rows);
    t->kv_head = index / parts * t->kv_heads;
    t->first_row = (parts - 1 - index % parts) * j->cut.task_rows;
    t->rows = min64(j->cut.task_rows, rows - t->first_row);
    const int64_t first_position = s->length - s->queries;
    t->first_key = first_visible(j->binding, s, first_position + t->first_row / group);
    t->end_key = end_visible(j->binding, s, first_position + (t->first_row + t->rows - 1) / group);
    return true;
}

// Narrows a task to one part of its keys, cut between pages.
static void split_keys(task *t, int64_t part, int64_t parts) {
    const int64_t first = t->first_key & -MAX_PAGE, pages = ceil_div(max64(t->end_key - first, 0), MAX_PAGE);
    t->first_key = max64(t->first_key, first + pages * part / parts * MAX_PAGE);
    t->end_key = min64(t->end_key, first + pages * (part + 1) / parts * MAX_PAGE);
}

// Folds another part's softmax into ours, by log-sum-exp.
static void merge(const task *t, workspace ours, workspace theirs) {
    const int64_t width = padded(t->binding->pool->value_dim);
    for (int64_t row = 0; row < all_rows(t); row++) {
        softmax_state *a = &ours.states[row], *b = &theirs.states[row];
        const float peak = fmaxf(a->peak, b->peak), keep = exp2f(a->peak - peak), add = exp2f(b->peak - peak);
        a->peak = peak, a->total = a->total * keep + b->total * add;
        for (int64_t i = row * width; i < (row + 1) * width; i++)
            ours.sums[i] = ours.sums[i] * keep + theirs.sums[i] * add;
    }
}

static void write_output(const task *t, workspace w) {
    const cpu_binding *binding = t->binding;
    const int64_t dim = binding->pool->value_dim;
    for (int64_t row = 0; row < all_rows(t); row++) {
        const row_place place = place_of(t, row);
        const softmax_state *state = &w.states[row];
        double total = state->total;
        if (binding->sinks && total)
            total += exp2(binding->sinks[place.head] * LOG2_E - state->origin - state->peak);
        const float factor = total ? (float)(1 / (total * binding->output_scale)) : 0;
        const float *sums = w.sums + row * padded(dim);
        float *out = output_of(t, place);
        for (int64_t i = 0; i < dim; i++) out[i] = total ? sums[i] * factor : 0;
    }
}

static void attend_worker(void *data, size_t worker) {
    job *j = data;
    const cpu_pool *pool = j->binding->pool;
    const int64_t splits = j->cut.splits;
    uintptr_t scratch = (uintptr_t)(pool->scratch + (int64_t)worker * j->cut.worker_bytes);
    const workspace own = carve_workspace(&scratch, pool, &j->cut);
    walk w = start_walk(j);
    for (int64_t index = take(j); find_rows(j, &w, index / splits); index = take(j)) {
        if (splits > 1) split_keys(&w.task, index % splits, splits);
        pool->isa->attention->attend(&w.task, splits > 1 ? split_results(j, own, index) : own);
        if (splits == 1) write_output(&w.task, own);
    }
}

static void merge_splits(const job *j) {
    const int64_t splits = j->cut.splits;
    walk w = start_walk(j);
    for (int64_t index = 0; find_rows(j, &w, index); index++) {
        const workspace first = split_results(j, (workspace){0}, index * splits);
        for (int64_t part = 1; part < splits; part++)
            merge(&w.task, first, split_results(j, first, index * splits + part));
        write_output(&w.task, first);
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

// An ea_attend.
EA_EXPORT const char *cpu_attend(const void *argument, const ea_call *call) {
    const cpu_binding *binding = argument;
    const cpu_pool *pool = binding->pool;
    int64_t queries = 0, appended = 0;
    for (const cpu_sequence *s = pool->sequences; s < pool->sequences + pool->sequence_count; s++)
        queries += s->queries, appended += s->appended;
    if (queries != call->queries || appended != call->appended)
        return "the tensors do not have the step's tokens";
    if (call->rotation.cos && (queries != appended || 2 * call->rotation.pairs > pool->head_dim))
        return "the rotation does not fit the queries and keys";
    job j = {.binding = binding, .call = call, .cut = plan(binding)};
    if (scratch_bytes(&j.cut) > pool->scratch_bytes) return "the pool has not entered this step";

    run(&j, append_worker, min64(pool->threads, 1 + appended * pool->kv_heads / THREAD_TOKENS));
    run(&j, attend_worker, j.cut.workers);
    if (j.cut.splits > 1) merge_splits(&j);
    return NULL;
}
