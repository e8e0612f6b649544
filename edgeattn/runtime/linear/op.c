// Linear as an op. A graph is untrusted and the kernels check nothing, so every size is checked here.
#include <stdlib.h>
#include <string.h>

#include "../ops.h"
#include "linear.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

const linear_isa *find_linear_isa(const char *name) {
    const linear_isa *sets[2] = {NULL, NULL};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    extern const linear_isa linear_avx512_vnni, linear_avx2;
    unsigned eax, ebx, ecx, edx; // older compilers' builtin does not know F16C
    if (HAS("avx2") && HAS("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        sets[1] = &linear_avx2;
    if (sets[1] && HAS("avx512vnni") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
        sets[0] = &linear_avx512_vnni;
#endif
    for (int i = 0; i < 2; i++)
        if (sets[i] && (!*name || !strcmp(name, sets[i]->name))) return sets[i];
    return NULL;
}

// ---- A node. All inputs but x and the addend are constants, so they are checked once.

enum { X, CODES, SCALES, NORM, GATE_CODES, GATE_SCALES, ADDEND, INPUTS };

static bool fits(const linear *l, const tensor *codes, const tensor *scales) {
    return codes->rank == 3 && codes->sizes[0] == l->columns && codes->sizes[1] == l->blocks &&
           codes->sizes[2] == 4 * l->bits && codes->count > 0 && scales->count == l->columns * l->blocks;
}

typedef struct {
    linear linear;
    void *halves;
} node;

static void note_reads(const linear *l, matrix m, team_reads *reads) {
    if (!m.codes) return;
    team_note(reads, m.codes, (size_t)(l->columns * l->blocks * 4 * l->bits));
    team_note(reads, m.scales, (size_t)(l->columns * l->blocks * l->scale_bytes));
}

static ort_status create(const op_call *call, void **state, team_reads *reads) {
    const tensor *in = call->in;
    linear l = {
        .columns = in[CODES].sizes[0],
        .blocks = in[CODES].sizes[1],
        .bits = in[CODES].sizes[2] / 4,
        .scale_bytes = sizeof(float),
        .weights = {in[CODES].data, in[SCALES].data},
        .gate = {in[GATE_CODES].data, in[GATE_SCALES].data},
        .norm = (const float *)in[NORM].data,
        .epsilon = call->epsilon,
    };
    if ((l.bits != 4 && l.bits != 8) || !fits(&l, &in[CODES], &in[SCALES]) ||
        (given(&in[GATE_CODES]) && !fits(&l, &in[GATE_CODES], &in[GATE_SCALES])) ||
        (given(&in[NORM]) && in[NORM].count != l.blocks * BLOCK))
        return refuse("the weights of a Linear node are not constants that fit each other");
    node *n = *state = malloc(sizeof *n);
    if (!n) return refuse("out of memory");
    n->linear = l, n->halves = halve_scales(call->processor.isa, &n->linear);
    note_reads(&n->linear, n->linear.weights, reads), note_reads(&n->linear, n->linear.gate, reads);
    return NULL;
}

static void destroy(void *state) { free(((node *)state)->halves), free(state); }

// ---- A call: round the rows, then multiply. Each thread takes a run of adjacent tasks.

enum {
    ROUNDING_ROWS = 8,
    TASKS_A_THREAD = 8, // for a few rows. Each task starts with a wait for memory
};

typedef struct {
    const linear_isa *isa;
    int64_t task_columns;
    linear linear;
} job;

static span part(int64_t index, int64_t size, int64_t count) {
    return (span){index * size, least((index + 1) * size, count)};
}

static void round_task(void *data, size_t task) {
    const job *j = data;
    j->isa->round(&j->linear, part((int64_t)task, ROUNDING_ROWS, j->linear.rows));
}

static void multiply_task(void *data, size_t task) {
    const job *j = data;
    const linear *l = &j->linear;
    const int64_t across = parts_of(l->columns, j->task_columns), index = (int64_t)task;
    j->isa->multiply(l, part(index / across, TASK_ROWS, l->rows),
                     part(index % across, j->task_columns, l->columns));
}

static ort_status run(const op_call *call) {
    job j = {.isa = call->processor.isa, .linear = ((const node *)call->state)->linear};
    linear *l = &j.linear;
    tensor x = call->in[X];
    const tensor *addend = &call->in[ADDEND];
    if ((given(&call->in[NORM]) && !l->norm) || (given(&call->in[GATE_CODES]) && !l->gate.codes))
        return refuse("the norm or the gate of a Linear node is not a constant");
    if (!x.rank || x.sizes[x.rank - 1] != l->blocks * BLOCK)
        return refuse("the input of a Linear node does not fit its weights");
    l->rows = x.count / (l->blocks * BLOCK);
    x.sizes[x.rank - 1] = l->columns;
    ort_status status = make_output(call, x.sizes, x.rank, &l->out);
    if (status || !l->rows) return status;
    if (given(addend) && addend->count != l->columns && addend->count != l->rows * l->columns)
        return refuse("the addend of a Linear node does not fit its result");
    l->x = (const float *)x.data, l->addend = (const float *)addend->data;
    l->addend_stride = addend->count == l->columns ? 0 : l->columns;

    char *scratch = malloc((size_t)(l->rows * rounded_bytes(l) + ALIGNMENT));
    if (!scratch) return refuse("out of memory");
    l->rounded = aligned(scratch);
    const int64_t tasks = call->processor.threads * TASKS_A_THREAD * parts_of(l->rows, 32);
    j.task_columns = parts_of(parts_of(l->columns, 2 * MAX_LANES), tasks) * 2 * MAX_LANES;
    call->parallel(call->parallel_context, round_task, &j, (size_t)parts_of(l->rows, ROUNDING_ROWS));
    call->parallel(call->parallel_context, multiply_task, &j,
                   (size_t)(parts_of(l->rows, TASK_ROWS) * parts_of(l->columns, j.task_columns)));
    free(scratch);
    return NULL;
}

const op linear_op = {
    .inputs = INPUTS,
    .required = SCALES + 1,
    .types = {ORT_TYPE_FLOAT, [CODES] = ORT_TYPE_UINT8, ORT_TYPE_FLOAT, ORT_TYPE_FLOAT,
              [GATE_CODES] = ORT_TYPE_UINT8, ORT_TYPE_FLOAT, ORT_TYPE_FLOAT},
    .create = create,
    .run = run,
    .destroy = destroy,
};
