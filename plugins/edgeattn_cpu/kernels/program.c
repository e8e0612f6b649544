// One step of a program: its ops in order, each as a job or two for the thread pool.
#include <string.h>

#include "program.h"

static void gather_row(const cpu_step *step, const cpu_op *op, int64_t row) {
    int64_t index = ((const int64_t *)step->buffers[op->x.buffer])[row];
    float *out = row_of(step, op->out, row, 0);
    for (const cpu_part *source = op->parts;; source++) {
        const int64_t count = source->matrix ? source->matrix->outputs : step->counts[source->tensor.count];
        if (index >= count) {
            index -= count;
            continue;
        }
        if (source->matrix)
            step->isa->matmul->dequantize(source->matrix, index, out);
        else
            memcpy(out, row_of(step, source->tensor, index, 0), (size_t)op->out.width * sizeof *out);
        return;
    }
}

static void join_row(const cpu_step *step, const cpu_op *op, int64_t row) {
    float *out = row_of(step, op->out, row, 0);
    for (const cpu_part *part = op->parts; part < op->parts + op->part_count; part++) {
        const size_t count = (size_t)(part->end - part->first);
        memcpy(out, row_of(step, part->tensor, row, part->first), count * sizeof *out);
        out += count;
    }
}

static elementwise_call elementwise_of(const cpu_step *step, const cpu_op *op, int64_t row, span columns) {
    return (elementwise_call){
        .rows = 1,
        .columns = columns.end - columns.first,
        .x = rows_from(step, op->x, row, columns.first),
        .times = rows_from(step, op->times, row, columns.first),
        .residual = rows_from(step, op->residual, row, columns.first),
        .gain = from_column(op->gain, columns.first),
        .bias = from_column(op->bias, columns.first),
        .activation = op->activation,
        .out = row_of(step, op->out, row, columns.first),
    };
}

// An Elementwise is a Norm that normalises no columns.
static void norm_row(const cpu_step *step, const cpu_op *op, int64_t row) {
    const struct elementwise_kernels *kernels = step->isa->elementwise;
    for (int64_t first = 0; first < op->columns; first += op->size) {
        elementwise_call e = elementwise_of(step, op, row, (span){first, first + op->size});
        const moments m = kernels->measure(e.x.data, op->size, op->centered, op->epsilon);
        e.center = m.center, e.activation.before = m.scale;
        kernels->apply(&e);
    }
    const elementwise_call rest = elementwise_of(step, op, row, (span){op->columns, op->out.width});
    if (rest.columns) kernels->apply(&rest);
}

static void rows_task(void *data, size_t task) {
    const cpu_step *step = ((const step_op *)data)->step;
    const cpu_op *op = ((const step_op *)data)->op;
    const int64_t count = row_count(step, op);
    const span rows = part_of(count, (int64_t)task, row_tasks(step, count, op->out.width));
    for (int64_t row = rows.first; row < rows.end; row++)
        (op->kind == GATHER ? gather_row : op->kind == JOIN ? join_row : norm_row)(step, op, row);
}

// An ea_parallel, whose context is a forecast.
static void run_attention_workers(void *next, ea_work *work, void *data, size_t workers) {
    run_tasks((int64_t)workers, work, data, (int64_t)workers, *(const forecast *)next);
}

ea_attend cpu_attend;

static const char *run_attention(const cpu_step *step, const cpu_op *op, cpu_attending a, forecast next) {
    const cpu_pool *pool = a.binding.pool;
    const int64_t token = op->x.width * (int64_t)sizeof(float),
                  head = pool->head_dim * (int64_t)sizeof(float);
    const char *q = (const char *)row_of(step, op->x, 0, 0), *k = q + a.binding.heads * head;
    a.binding.layer = op->layer;
    a.call.queries = row_count(step, op), a.call.appended = op->shared ? 0 : a.call.queries;
    a.call.q = (ea_rows){q, token, head};
    if (!op->shared) {
        a.call.k = (ea_rows){k, token, head};
        a.call.v = (ea_rows){k + pool->kv_heads * head, token, pool->value_dim * (int64_t)sizeof(float)};
    }
    a.call.out = row_of(step, op->out, 0, 0);
    a.call.parallel = run_attention_workers, a.call.parallel_context = &next;
    return cpu_attend(&a.binding, &a.call);
}

static const char *run_op(const cpu_step *step, const cpu_op *op, const cpu_attending *attendings) {
    step_op self = {step, op}, later = {step, op + 1};
    const cpu_op *end = step->ops + step->op_count;
    while (later.op < end && (later.op->kind != MATMUL || !row_count(step, later.op))) later.op++;
    const forecast next = {later.op < end ? predict_linear : NULL, &later};

    switch (op->kind) {
    case ATTEND: return run_attention(step, op, attendings[op->attending], next);
    case MATMUL: run_linear(step, op, next); break;
    case CONVOLVE: run_convolve(step, op, next); break;
    case DELTA_RULE: run_delta_rule(step, op, next); break;
    default:
        run_tasks(step->threads, rows_task, &self, row_tasks(step, row_count(step, op), op->out.width), next);
    }
    return NULL;
}

// For the counts that the step now has.
EA_EXPORT int64_t cpu_step_scratch_bytes(const cpu_step *step) {
    int64_t most = 0;
    for (const cpu_op *op = step->ops; op < step->ops + step->op_count; op++) {
        if (op->kind == MATMUL) most = max64(most, linear_scratch_bytes(step, op));
        if (op->kind == DELTA_RULE)
            most = max64(most, row_count(step, op) * op->value_heads * (int64_t)sizeof(delta_gates));
    }
    return most;
}

// Goes on from `step->done`, to the end unless that takes long. Returns NULL, or a static message.
EA_EXPORT const char *cpu_run(cpu_step *step, const cpu_attending *attendings) {
    const cpu_step fixed = *step; // other threads read it, so it must not share a cache line with `done`
    const double start = seconds_now();
    for (double before = start; step->done < fixed.op_count; step->done++) {
        if (before - start > fixed.call_seconds) break;
        const cpu_op *op = &fixed.ops[step->done];
        if (!row_count(&fixed, op)) continue;
        const char *failure = run_op(&fixed, op, attendings);
        if (failure) return failure;
        const double after = seconds_now();
        if (fixed.seconds) fixed.seconds[step->done] += after - before;
        before = after;
    }
    return NULL;
}
