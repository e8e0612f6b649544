// The library's entrance for onnxruntime, and what ops.h declares.
#include "ops.h"

struct ort_functions ort;

ort_status read_tensor(const void *value, tensor *x) {
    void *shape = NULL, *data = NULL;
    ort_status status = NULL;
    if (!value || (status = ort.GetTensorTypeAndShape(value, &shape))) return status;
    status = ort.GetDimensionsCount(shape, &x->rank);
    if (!status)
        status = x->rank > MAX_RANK ? ort.CreateStatus(ORT_CODE_FAIL, "an input has more than four axes")
                                    : ort.GetDimensions(shape, x->sizes, x->rank);
    ort.ReleaseTensorTypeAndShapeInfo(shape);
    if (status || (status = ort.GetTensorMutableData(value, &data))) return status;
    uint64_t count = 1; // may wrap before it meets a 0
    for (size_t axis = 0; axis < x->rank; axis++) count *= (uint64_t)x->sizes[axis];
    x->given = true, x->data = data, x->count = (int64_t)count;
    return NULL;
}

ort_status read_input(const void *context, size_t index, tensor *x) {
    const void *value = NULL;
    size_t count;
    ort_status status = ort.KernelContext_GetInputCount(context, &count);
    if (!status && index < count) status = ort.KernelContext_GetInput(context, index, &value);
    return status ? status : read_tensor(value, x);
}

ort_status make_output(void *context, const int64_t *sizes, size_t rank, float **data) {
    void *value, *out = NULL;
    ort_status status = ort.KernelContext_GetOutput(context, 0, sizes, rank, &value);
    if (!status) status = ort.GetTensorMutableData(value, &out);
    *data = out;
    return status;
}

void parallel(void *context, ea_work *work, void *data, size_t workers) {
    if (workers == 1) {
        work(data, 0);
        return;
    }
    ort_status status = ort.KernelContext_ParallelFor(context, work, workers, 0, data);
    if (status) // only for want of a context, before any work
        ort.ReleaseStatus(status);
}

typedef struct {
    ort_op functions;
    const char *name;
} named_op;

static const char *provider(const void *op) { return (void)op, NULL; }
static size_t output_count(const void *op) { return (void)op, 1; }
static int output_type(const void *op, size_t index) { return (void)op, (void)index, ORT_TYPE_FLOAT; }
static int output_need(const void *op, size_t index) { return (void)op, (void)index, ORT_PORT_REQUIRED; }
static int memory(const void *op, size_t index) { return (void)op, (void)index, ORT_MEMORY_DEFAULT; }

static const char *name_of(const void *op) { return ((const named_op *)op)->name; }

// `domain` is made on the first call. It and `ops` must outlive every session.
static ort_status add_domain(void *options, void **domain, const char *name, named_op *ops,
                             ort_op functions) {
    if (!*domain) {
        functions.version = ORT_OP_VERSION, functions.GetName = name_of;
        functions.GetExecutionProviderType = provider, functions.GetInputMemoryType = memory;
        functions.GetOutputTypeCount = output_count, functions.GetOutputType = output_type;
        functions.GetOutputCharacteristic = output_need;
        void *made;
        ort_status status = ort.CreateCustomOpDomain(name, &made);
        for (named_op *op = ops; !status && op->name; op++)
            op->functions = functions, status = ort.CustomOpDomain_Add(made, op);
        if (status) return status;
        *domain = made;
    }
    return ort.AddCustomOpDomain(options, *domain);
}

// onnxruntime calls this for each SessionOptions, and loading.py lets one thread in at a time.
EA_EXPORT ort_status RegisterCustomOps(void *options, const ort_base *base) {
    static named_op attentions[] = {{.name = "FusedAttention"}, {.name = NULL}};
    static named_op linears[] = {
        {.name = "Linear"},          {.name = "NormedLinear"},         {.name = "LinearAdd"},
        {.name = "NormedLinearAdd"}, {.name = "GatedLinear"},          {.name = "NormedGatedLinear"},
        {.name = "GatedLinearAdd"},  {.name = "NormedGatedLinearAdd"}, {.name = NULL},
    };
    static void *attention, *linear;
    if (!attention) {
        const ort_function *table = base->GetApi(ORT_TABLE_VERSION);
#define LOOK_UP(slot, name, result, parameters) ort.name = (result(*) parameters)table[slot];
        ORT_FUNCTIONS(LOOK_UP)
    }
    ort_status status = add_domain(options, &attention, "edgeattn", attentions, attention_op);
    if (status || !has_linear_kernels()) return status;
    return add_domain(options, &linear, "edgeattn.linear", linears, linear_op);
}
