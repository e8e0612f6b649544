// All the calls to and from onnxruntime.
#include <stdlib.h>

#include "bridge.h"

#define DECLARE(slot, name, result, parameters) result(*name) parameters;
static struct { ORT_FUNCTIONS(DECLARE) } ort;

static const int INPUT_TYPES[INPUTS] = {
    [TICKET] = ORT_TYPE_INT64, [Q] = ORT_TYPE_FLOAT,    [K] = ORT_TYPE_FLOAT,   [V] = ORT_TYPE_FLOAT,
    [MASK] = ORT_TYPE_BOOL,    [BIAS] = ORT_TYPE_FLOAT, [COS] = ORT_TYPE_FLOAT, [SIN] = ORT_TYPE_FLOAT,
};

// ---- What a run may ask of onnxruntime.

ort_status refuse(const char *why) { return ort.CreateStatus(ORT_CODE_FAIL, why); }

ort_status make_output(void *context, const int64_t sizes[3], float **data) {
    void *value, *memory = NULL;
    ort_status status = ort.KernelContext_GetOutput(context, 0, sizes, 3, &value);
    if (!status) status = ort.GetTensorMutableData(value, &memory);
    *data = memory;
    return status;
}

void on_session_threads(void *context, ea_work *work, void *data, size_t workers) {
    if (workers == 1) {
        work(data, 0);
        return;
    }
    ort_status status = ort.KernelContext_ParallelFor(context, work, workers, 0, data);
    if (status) // only for want of a context, before any work
        ort.ReleaseStatus(status);
}

// ---- The kernel, of which each node has one.

typedef struct {
    int64_t index;
    size_t inputs; // a node may leave out its last ones
} kernel;

static ort_status create(const void *op, const void *api, const void *info, void **made) {
    (void)op, (void)api;
    kernel node;
    ort_status status = ort.KernelInfoGetAttribute_int64(info, "index", &node.index);
    if (status || (status = ort.KernelInfo_GetInputCount(info, &node.inputs))) return status;
    if (!(*made = malloc(sizeof node))) return refuse("out of memory");
    *(kernel *)*made = node;
    return NULL;
}

static ort_status read_shape(const void *shape, int wanted_type, tensor *x) {
    int type;
    size_t rank;
    ort_status status = ort.GetTensorElementType(shape, &type);
    if (status || (status = ort.GetDimensionsCount(shape, &rank))) return status;
    if (type != wanted_type) return refuse("an input has the wrong type");
    if (rank > MAX_RANK) return refuse("an input has more than four axes");
    x->rank = (int)rank;
    return ort.GetDimensions(shape, x->sizes, rank);
}

static ort_status read_input(const void *context, size_t index, tensor *x) {
    const void *value = NULL;
    void *shape, *data;
    ort_status status = ort.KernelContext_GetInput(context, index, &value);
    if (status || !value || (status = ort.GetTensorTypeAndShape(value, &shape))) return status;
    status = read_shape(shape, INPUT_TYPES[index], x);
    ort.ReleaseTensorTypeAndShapeInfo(shape);
    if (status || (status = ort.GetTensorMutableData(value, &data))) return status;
    uint64_t count = 1; // may wrap before it meets a 0
    for (int axis = 0; axis < x->rank; axis++) count *= (uint64_t)x->sizes[axis];
    x->given = true, x->data = data, x->count = (int64_t)count;
    return NULL;
}

static ort_status compute(void *made, void *context) {
    const kernel *node = made;
    node_run run = {.index = node->index, .context = context};
    for (size_t i = 0; i < node->inputs && i < INPUTS; i++) {
        ort_status status = read_input(context, i, &run.in[i]);
        if (status) return status;
    }
    return run_attention(&run);
}

// ---- The op, as onnxruntime wants it described.

static const char *op_name(const void *op) { return (void)op, "FusedAttention"; }
static const char *provider(const void *op) { return (void)op, NULL; } // the CPU's
static size_t input_count(const void *op) { return (void)op, INPUTS; }
static int input_type(const void *op, size_t i) { return (void)op, INPUT_TYPES[i]; }
static int input_need(const void *op, size_t i) {
    return (void)op, i <= Q ? ORT_PORT_REQUIRED : ORT_PORT_OPTIONAL;
}
static int input_memory(const void *op, size_t i) { return (void)op, (void)i, ORT_MEMORY_DEFAULT; }
static size_t output_count(const void *op) { return (void)op, 1; }
static int output_type(const void *op, size_t i) { return (void)op, (void)i, ORT_TYPE_FLOAT; }
static int output_need(const void *op, size_t i) { return (void)op, (void)i, ORT_PORT_REQUIRED; }

static const ort_op FUSED_ATTENTION = {
    .version = ORT_OP_VERSION,
    .GetName = op_name,
    .GetExecutionProviderType = provider,
    .GetInputTypeCount = input_count,
    .GetInputType = input_type,
    .GetInputCharacteristic = input_need,
    .GetInputMemoryType = input_memory,
    .GetOutputTypeCount = output_count,
    .GetOutputType = output_type,
    .GetOutputCharacteristic = output_need,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = free,
};

// onnxruntime calls this for each SessionOptions, and loading.py lets one thread in at a time.
EA_EXPORT ort_status RegisterCustomOps(void *options, const ort_base *base) {
    static void *domain; // must outlive every session
    if (!domain) {
        const ort_function *table = base->GetApi(ORT_TABLE_VERSION);
#define LOOK_UP(slot, name, result, parameters) ort.name = (result(*) parameters)table[slot];
        ORT_FUNCTIONS(LOOK_UP)
        void *made;
        ort_status status = ort.CreateCustomOpDomain("edgeattn", &made);
        if (status || (status = ort.CustomOpDomain_Add(made, &FUSED_ATTENTION))) return status;
        domain = made;
    }
    return ort.AddCustomOpDomain(options, domain);
}
