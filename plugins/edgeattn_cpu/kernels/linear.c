// A MatMul, in two jobs. The first normalises each row and prepares it for the matmul: a few rows are one
// task, which needs no other thread. The second multiplies, and finishes each tile while it is in the cache.
#include "program.h"

enum {
    TASK_ROWS = 11 * MATMUL_ROWS, // the most that share one unpacking of the weights
    TILE_FLOATS = TASK_ROWS * MATMUL_OUTPUTS,
    TILE_PANELS = MATMUL_OUTPUTS / PANEL,
    TASKS_A_THREAD = 8,        // for a few rows. Each task starts with a wait for memory
    THREAD_WORK = 1 << 15,     // the fewest multiply-adds worth giving to a thread
    PREFETCH_BYTES = 256 << 10 // a core's second cache must hold them
};

// Matrices that read the same prepared rows, with their panels counted end to end. A gate's two count once.
typedef struct {
    const cpu_step *step;
    const cpu_op *op;
    const cpu_part *parts;
    int64_t part_count, first_column;
    int64_t rows, panels, threads;
    int64_t prepare_tasks;
    int64_t task_panels, across, down; // a thread's share is `down` times `across` tasks
} linear;

static int64_t panels_of(const cpu_matrix *m) { return ceil_div(m->outputs, PANEL); }

static linear linear_from(const cpu_step *step, const cpu_op *op, const cpu_part *first) {
    linear l = {.step = step, .op = op, .parts = first, .rows = row_count(step, op)};
    const cpu_part *end = op->parts + (op->gated ? 1 : op->part_count);
    for (const cpu_part *part = first; part < end && prepares_alike(first->matrix, part->matrix); part++)
        l.panels += panels_of(part->matrix), l.part_count++;
    const double work = (double)l.rows * (double)(l.panels * PANEL) * (double)op->x.width;
    l.threads =
        work < THREAD_WORK * (double)step->threads ? 1 + (int64_t)(work / THREAD_WORK) : step->threads;
    l.threads = min64(l.threads, l.panels);
    return l;
}

// The outputs of part `index` that lie within these panels. May be empty.
static span outputs_within(const linear *l, int64_t index, span panels) {
    for (int64_t i = 0; i < index; i++) {
        const int64_t before = panels_of(l->parts[i].matrix);
        panels.first -= before, panels.end -= before;
    }
    return (span){max64(panels.first, 0) * PANEL, min64(panels.end * PANEL, l->parts[index].matrix->outputs)};
}

// The scratch has the prepared rows, and then a normalised row for each task that prepares.
static int64_t normalised_at(const cpu_op *op, const cpu_matrix *m, int64_t rows, int64_t task) {
    return round_up(prepared_bytes(m, rows), 64) + task * padded(op->x.width) * (int64_t)sizeof(float);
}

static void prepare_task(void *data, size_t task) {
    const linear *l = data;
    const cpu_op *op = l->op;
    const cpu_isa *isa = l->step->isa;
    const cpu_matrix *m = l->parts->matrix;
    float *normalised = (float *)(l->step->scratch + normalised_at(op, m, l->rows, (int64_t)task));
    const span rows = part_of(l->rows, (int64_t)task, l->prepare_tasks);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const float *x = row_of(l->step, op->x, row, 0);
        if (op->size || op->gain) {
            const float scale =
                op->size ? isa->elementwise->measure(x, op->size, false, op->epsilon).scale : 1;
            isa->elementwise->apply(&(elementwise_call){.rows = 1,
                                                        .columns = op->x.width,
                                                        .x = {x, 0},
                                                        .gain = op->gain,
                                                        .activation = {IDENTITY, scale, 1},
                                                        .out = normalised});
            x = normalised;
        }
        isa->matmul->prepare(m, x, row, l->step->scratch);
    }
}

// `column` is where the first of these outputs lies in the op's result.
static void multiply_tile(const linear *l, const cpu_part *part, span rows, span outputs, int64_t column) {
    const cpu_step *step = l->step;
    const cpu_op *op = l->op;
    const int64_t columns = outputs.end - outputs.first, stride = padded(columns);
    _Alignas(64) float tiles[2][TILE_FLOATS];
    for (int64_t i = 0; i <= op->gated; i++)
        step->isa->matmul->multiply(part[i].matrix, step->scratch, rows, outputs, tiles[i], stride);
    step->isa->elementwise->apply(&(elementwise_call){
        .rows = rows.end - rows.first,
        .columns = columns,
        .x = {tiles[0], stride},
        .x_bias = from_column(op->bias, column),
        .activation = op->activation,
        .times = {op->gated ? tiles[1] : NULL, stride},
        .times_bias = op->gated ? from_column(op->bias, op->out.width + column) : NULL,
        .residual = rows_from(step, op->residual, rows.first, column),
        .out = row_of(step, op->out, rows.first, column),
        .out_stride = op->out.width,
    });
}

static bool has_epilogue(const cpu_op *op) {
    const cpu_activation a = op->activation;
    return op->gated || op->bias || op->residual.width || a.function != IDENTITY || a.before != 1 ||
           a.after != 1;
}

// `start` is the column of the part's first output.
static void multiply_part(const linear *l, const cpu_part *part, span rows, span outputs, int64_t start) {
    const cpu_op *op = l->op;
    if (!has_epilogue(op) && outputs.end % PANEL == 0) {
        float *out = row_of(l->step, op->out, rows.first, start + outputs.first);
        l->step->isa->matmul->multiply(part->matrix, l->step->scratch, rows, outputs, out, op->out.width);
        return;
    }
    const int64_t most = TASK_ROWS / (rows.end - rows.first) * MATMUL_OUTPUTS;
    for (int64_t first = outputs.first; first < outputs.end; first += most)
        multiply_tile(l, part, rows, (span){first, min64(first + most, outputs.end)}, start + first);
}

// Threads get equally many panels, so the last task of a share is the short one, and the first to be stolen.
static void multiply_task(void *data, size_t task) {
    const linear *l = data;
    const int64_t across = (int64_t)task % l->across, down = (int64_t)task / l->across % l->down;
    const span share = part_of(l->panels, (int64_t)task / l->across / l->down, l->threads);
    const int64_t first = share.first + across * l->task_panels;
    const span panels = {first, min64(first + l->task_panels, share.end)};
    const span tiles = part_of(ceil_div(l->rows, MATMUL_ROWS), down, l->down);
    const span rows = {tiles.first * MATMUL_ROWS, min64(tiles.end * MATMUL_ROWS, l->rows)};
    for (int64_t i = 0, start = l->first_column; i < l->part_count; start += l->parts[i++].matrix->outputs) {
        const span outputs = outputs_within(l, i, panels);
        if (outputs.first < outputs.end) multiply_part(l, &l->parts[i], rows, outputs, start);
    }
}

void run_linear(const cpu_step *step, const cpu_op *op, forecast next) {
    const step_op self = {step, op};
    for (int64_t column = 0, index = 0; column < op->out.width;) {
        linear l = linear_from(step, op, op->parts + index);
        const int64_t share = ceil_div(l.panels, l.threads);
        l.first_column = column;
        l.prepare_tasks = row_tasks(step, l.rows, op->x.width);
        l.task_panels = round_up(ceil_div(share, TASKS_A_THREAD * ceil_div(l.rows, 32)), TILE_PANELS);
        l.across = ceil_div(share, l.task_panels), l.down = ceil_div(l.rows, TASK_ROWS);
        run_tasks(step->threads, prepare_task, &l, l.prepare_tasks, (forecast){predict_linear, &self});
        run_tasks(l.threads, multiply_task, &l, l.threads * l.down * l.across, next);
        for (int64_t i = 0; i < l.part_count; i++) column += op->parts[index++].matrix->outputs;
    }
}

// The start of the thread's share of the weights.
void predict_linear(const void *matmul, int64_t thread, upcoming_reads *reads) {
    const step_op *of = matmul;
    const linear l = linear_from(of->step, of->op, of->op->parts);
    if (thread >= l.threads) return;
    span share = part_of(l.panels, thread, l.threads);
    const int64_t fitting = (PREFETCH_BYTES >> l.op->gated) / panel_bytes(l.parts->matrix);
    share.end = min64(share.end, share.first + fitting);
    for (int64_t i = 0; i < l.part_count + l.op->gated; i++) {
        const span outputs = outputs_within(&l, l.op->gated ? 0 : i, share);
        if (outputs.first < outputs.end) l.step->isa->matmul->add_reads(l.parts[i].matrix, outputs, reads);
    }
}

int64_t linear_scratch_bytes(const cpu_step *step, const cpu_op *op) {
    const int64_t rows = row_count(step, op), tasks = row_tasks(step, rows, op->x.width);
    int64_t most = 0;
    for (int64_t i = 0; i < op->part_count; i++)
        most = max64(most, normalised_at(op, op->parts[i].matrix, rows, tasks));
    return most;
}
