// Linear as a custom op. A graph is untrusted and the kernels check nothing, so every size is checked here.
#include <stdlib.h>
#include <string.h>

#include "../ops.h"
#include "linear.h"

// ---- Instruction sets. Without one the op is not registered, and onnxruntime runs the node's function.

static const linear_isa *chosen;
static int64_t chosen_threads;

bool has_linear_kernels(void) { return chosen; }

// For the sessions opened from now on: the named set, or for "" the fastest. Whether this processor has it.
EA_EXPORT bool ea_choose_linear(const char *name, int64_t threads) {
    const linear_isa *sets[2] = {NULL, NULL};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    extern const linear_isa linear_avx512_vnni, linear_avx2;
    if (HAS("avx2") && HAS("fma")) sets[1] = &linear_avx2;
    if (sets[1] && HAS("avx512vnni") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
        sets[0] = &linear_avx512_vnni;
#endif
    chosen = NULL, chosen_threads = threads > 0 ? threads : 1;
    for (int i = 0; i < 2 && !chosen; i++)
        if (sets[i] && (!*name || !strcmp(name, sets[i]->name))) chosen = sets[i];
    return chosen;
}

// ---- A node. All inputs but x and the addend are constants, so they are checked once.

enum { X, CODES, SCALES, NORM, GATE_CODES, GATE_SCALES, ADDEND, INPUTS };

typedef struct {
    const linear_isa *isa;
    int64_t threads, task_columns;
    linear linear;
} kernel;

static ort_status refuse(const char *why) { return ort.CreateStatus(ORT_CODE_FAIL, why); }

static bool fits(const linear *l, const tensor *codes, const tensor *scales) {
    return codes->rank == 3 && codes->sizes[0] == l->columns && codes->sizes[1] == l->blocks &&
           codes->sizes[2] == 4 * l->bits && codes->count > 0 && scales->count == l->columns * l->blocks;
}

static ort_status create(const void *op, const void *api, const void *info, void **made) {
    (void)op, (void)api;
    tensor in[INPUTS] = {0};
    size_t count;
    ort_status status = ort.KernelInfo_GetInputCount(info, &count);
    for (size_t index = CODES; !status && index < count && index < ADDEND; index++) {
        const void *value = NULL;
        int is_constant = false;
        status = ort.KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value);
        if (!status && is_constant) status = read_tensor(value, &in[index]);
    }
    linear l = {
        .columns = in[CODES].sizes[0],
        .blocks = in[CODES].sizes[1],
        .bits = in[CODES].sizes[2] / 4,
        .weights = {in[CODES].data, (const float *)in[SCALES].data},
        .gate = {in[GATE_CODES].data, (const float *)in[GATE_SCALES].data},
        .norm = (const float *)in[NORM].data,
    };
    if (status || (status = ort.KernelInfoGetAttribute_float(info, "epsilon", &l.epsilon))) return status;
    if ((l.bits != 4 && l.bits != 8) || !fits(&l, &in[CODES], &in[SCALES]) ||
        (in[GATE_CODES].given && !fits(&l, &in[GATE_CODES], &in[GATE_SCALES])) ||
        (in[NORM].given && in[NORM].count != l.blocks * BLOCK))
        return refuse("the weights of a Linear node are not constants that fit each other");
    kernel *k = *made = malloc(sizeof *k);
    if (!k) return refuse("out of memory");
    *k = (kernel){.isa = chosen, .threads = chosen_threads, .linear = l};
    return NULL;
}

// ---- A call: round the rows, then multiply. onnxruntime's threads each take a run of adjacent tasks.

enum {
    ROUNDING_ROWS = 8,
    TASKS_A_THREAD = 4, // for a few rows. Each task starts with a wait for memory
    ALIGNMENT = 64,
};

static span part(int64_t index, int64_t size, int64_t count) {
    return (span){index * size, least((index + 1) * size, count)};
}

static void round_task(void *data, size_t task) {
    const kernel *k = data;
    k->isa->round(&k->linear, part((int64_t)task, ROUNDING_ROWS, k->linear.rows));
}

static void multiply_task(void *data, size_t task) {
    const kernel *k = data;
    const linear *l = &k->linear;
    const int64_t across = parts_of(l->columns, k->task_columns), index = (int64_t)task;
    k->isa->multiply(l, part(index / across, TASK_ROWS, l->rows),
                     part(index % across, k->task_columns, l->columns));
}

static ort_status compute(void *created, void *context) {
    kernel k = *(const kernel *)created;
    linear *l = &k.linear;
    tensor x = {0}, addend = {0};
    ort_status status = read_input(context, X, &x);
    if (status || (status = read_input(context, ADDEND, &addend))) return status;
    if (!x.rank || x.sizes[x.rank - 1] != l->blocks * BLOCK)
        return refuse("the input of a Linear node does not fit its weights");
    l->rows = x.count / (l->blocks * BLOCK);
    x.sizes[x.rank - 1] = l->columns;
    if ((status = make_output(context, x.sizes, x.rank, &l->out)) || !l->rows) return status;
    if (addend.given && addend.count != l->columns && addend.count != l->rows * l->columns)
        return refuse("the addend of a Linear node does not fit its result");
    l->x = (const float *)x.data, l->addend = (const float *)addend.data;
    l->addend_stride = addend.count == l->columns ? 0 : l->columns;

    char *scratch = malloc((size_t)(l->rows * rounded_bytes(l) + ALIGNMENT));
    if (!scratch) return refuse("out of memory");
    l->rounded = scratch + -(uintptr_t)scratch % ALIGNMENT;
    const int64_t tasks = k.threads * TASKS_A_THREAD * parts_of(l->rows, 32);
    k.task_columns = parts_of(parts_of(l->columns, 2 * MAX_LANES), tasks) * 2 * MAX_LANES;
    parallel(context, round_task, &k, (size_t)parts_of(l->rows, ROUNDING_ROWS));
    parallel(context, multiply_task, &k,
             (size_t)(parts_of(l->rows, TASK_ROWS) * parts_of(l->columns, k.task_columns)));
    free(scratch);
    return NULL;
}

static size_t input_count(const void *op) { return (void)op, INPUTS; }

static int input_need(const void *op, size_t index) {
    return (void)op, index <= SCALES ? ORT_PORT_REQUIRED : ORT_PORT_OPTIONAL;
}

static int input_type(const void *op, size_t index) {
    return (void)op, index == CODES || index == GATE_CODES ? ORT_TYPE_UINT8 : ORT_TYPE_FLOAT;
}

const ort_op linear_op = {
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetInputCharacteristic = input_need,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = free,
};
