// A Convolve and a DeltaRule, as tasks. Each reads a sequence's state from one slot, and writes it to
// another.
#include <math.h>
#include <string.h>

#include "program.h"

enum { TASK_ROWS = 32, TASK_COLUMNS = 512 }; // of a convolution: its taps and rows stay in the first cache

static const float *source_of(const cpu_op *op, const cpu_transition *t) {
    return t->source ? t->source + op->state_at : NULL;
}

// `token` counts from the start of the sequence's rows. Before that start lies its state, or zeros.
static const float *earlier_row(const step_op *self, const cpu_transition *t, int64_t token, int64_t column) {
    static const float zeros[TASK_COLUMNS];
    const cpu_op *op = self->op;
    if (token >= 0) return row_of(self->step, op->x, t->first_row + token, column);
    return t->source ? source_of(op, t) + (op->taps - 1 + token) * op->x.width + column : zeros;
}

static void convolve_task(void *data, size_t task) {
    const step_op *self = data;
    const cpu_step *step = self->step;
    const cpu_op *op = self->op;
    const int64_t width = op->x.width, across = ceil_div(width, TASK_COLUMNS);
    const int64_t first = (int64_t)task / across * TASK_ROWS, column = (int64_t)task % across * TASK_COLUMNS;
    const cpu_transition *t = step->transitions;
    convolve_call c = {.taps = op->taps,
                       .columns = min64(TASK_COLUMNS, width - column),
                       .weights = {op->weights + column, width}};
    for (int64_t row = first; row < min64(first + TASK_ROWS, row_count(step, op)); row++) {
        while (row >= t->first_row + t->tokens) t++;
        const int64_t token = row - t->first_row;
        for (int64_t tap = 0; tap < op->taps; tap++)
            c.rows[tap] = earlier_row(self, t, token + 1 - op->taps + tap, column);
        c.out = row_of(step, op->out, row, column);
        step->isa->recurrent->convolve(&c);
        step->isa->elementwise->apply(&(elementwise_call){.rows = 1,
                                                          .columns = c.columns,
                                                          .x = {c.out, 0},
                                                          .x_bias = from_column(op->bias, column),
                                                          .activation = op->activation,
                                                          .out = c.out});
        for (int64_t tap = 1; token + 1 == t->tokens && tap < op->taps; tap++)
            memcpy(t->target + op->state_at + (tap - 1) * width + column, c.rows[tap],
                   (size_t)c.columns * sizeof(float));
    }
}

void run_convolve(const cpu_step *step, const cpu_op *op, forecast next) {
    const int64_t tasks = ceil_div(row_count(step, op), TASK_ROWS) * ceil_div(op->x.width, TASK_COLUMNS);
    run_tasks(step->threads, convolve_task, &(step_op){step, op}, tasks, next);
}

// 1 / sqrt(the sum of squares + epsilon)
static float inverse_length(const step_op *self, int64_t row, int64_t head) {
    const cpu_op *op = self->op;
    const float *x = row_of(self->step, op->x, row, head * op->key_dim), dim = (float)op->key_dim;
    return self->step->isa->elementwise->measure(x, op->key_dim, false, op->epsilon / dim).scale / sqrtf(dim);
}

// The scratch gets the gates, as [row][value head].
static void gates_task(void *data, size_t task) {
    const step_op *self = data;
    const cpu_op *op = self->op;
    const int64_t count = row_count(self->step, op), group = op->value_heads / op->key_heads;
    const span rows = part_of(count, (int64_t)task, row_tasks(self->step, count, op->out.width));
    delta_gates *to = (delta_gates *)self->step->scratch + rows.first * op->value_heads;
    for (int64_t row = rows.first; row < rows.end; row++)
        for (int64_t key_head = 0; key_head < op->key_heads; key_head++) {
            const float *a = row_of(self->step, op->gates, row, 0), *b = a + op->value_heads;
            const float of_query = inverse_length(self, row, key_head);
            const float of_key = inverse_length(self, row, op->key_heads + key_head);
            for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
                const float x = a[head] + op->decay_bias[head];
                const float softplus = (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
                const float decay = expf(op->decay_scale[head] * softplus), beta = 1 / (1 + expf(-b[head]));
                *to++ = (delta_gates){decay, decay * of_key, beta * of_key, (float)op->scale * of_query};
            }
        }
}

// Sets whether this thread takes denormals for zeros, and returns whether it did.
static bool flush_denormals(bool wanted) {
#if defined __x86_64__
    const unsigned flags = 0x8040, before = __builtin_ia32_stmxcsr(); // FTZ and DAZ
    __builtin_ia32_ldmxcsr(wanted ? before | flags : before & ~flags);
    return before & flags;
#elif defined __aarch64__
    uint64_t flags = 1 << 24, before; // FZ
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    __asm__ volatile("msr fpcr, %0" : : "r"(wanted ? before | flags : before & ~flags) : "memory");
    return before & flags;
#else
    return wanted;
#endif
}

// One value head of one sequence.
static void delta_task(void *data, size_t task) {
    const cpu_step *step = ((const step_op *)data)->step;
    const cpu_op *op = ((const step_op *)data)->op;
    // Heads count slowest, so that each thread's share has some of every sequence, long or short.
    const cpu_transition *t = step->transitions + (int64_t)task % step->transition_count;
    const int64_t head = (int64_t)task / step->transition_count, keys = op->key_heads * op->key_dim;
    const int64_t key_head = head / (op->value_heads / op->key_heads),
                  at = head * op->key_dim * op->value_dim;
    const float *x = row_of(step, op->x, t->first_row, 0);
    // What is not written again decays through the denormals, which many processors take 100 times as long
    // for.
    const bool flushed = flush_denormals(true);
    step->isa->recurrent->delta_rule(&(delta_call){
        .tokens = t->tokens,
        .key_dim = op->key_dim,
        .value_dim = op->value_dim,
        .q = x + key_head * op->key_dim,
        .k = x + keys + key_head * op->key_dim,
        .v = x + 2 * keys + head * op->value_dim,
        .x_stride = op->x.width,
        .gates = (const delta_gates *)step->scratch + t->first_row * op->value_heads + head,
        .gates_stride = op->value_heads,
        .source = from_column(source_of(op, t), at),
        .target = t->target + op->state_at + at,
        .out = row_of(step, op->out, t->first_row, head * op->value_dim),
        .out_stride = op->out.width,
    });
    flush_denormals(flushed);
}

void run_delta_rule(const cpu_step *step, const cpu_op *op, forecast next) {
    step_op self = {step, op};
    run_tasks(step->threads, gates_task, &self, row_tasks(step, row_count(step, op), op->out.width), next);
    run_tasks(step->threads, delta_task, &self, step->transition_count * op->value_heads, next);
}
