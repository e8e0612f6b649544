// The library's entrance for onnxruntime.
#include "ops.h"

struct ort_functions ort;

ort_status read_tensor(const void *value, tensor *x) {
    void *shape = NULL, *data = NULL;
    size_t rank = 0;
    ort_status status = NULL;
    if (!value || (status = ort.GetTensorTypeAndShape(value, &shape))) return status;
    if (!(status = ort.GetTensorElementType(shape, &x->type))) status = ort.GetDimensionsCount(shape, &rank);
    if (!status)
        status = rank > MAX_RANK ? refuse("an input has more than four axes")
                                 : ort.GetDimensions(shape, x->sizes, rank);
    ort.ReleaseTensorTypeAndShapeInfo(shape);
    if (status || (status = ort.GetTensorMutableData(value, &data))) return status;
    uint64_t count = 1; // may wrap before it meets a 0
    for (size_t axis = 0; axis < rank; axis++) count *= (uint64_t)x->sizes[axis];
    x->rank = (int)rank, x->data = data, x->count = (int64_t)count;
    return NULL;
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

// ---- What the next session gets. Where an op is not registered, onnxruntime runs the node's function.

static processor chosen;
static bool chained;

EA_EXPORT void ea_choose_kernels(const char *isa, int64_t threads, bool chains) {
    chosen = (processor){find_linear_isa(isa), threads > 0 ? threads : 1}, chained = chains;
}

EA_EXPORT bool ea_has_kernels(const char *isa) { return find_linear_isa(isa); }

// ---- The ops, as onnxruntime wants them described.

typedef struct {
    ort_op functions;
    const char *name;
    const op *op; // NULL for a Chain, which has any number of inputs of any types
} named_op;

static const op *op_of(const void *named) { return ((const named_op *)named)->op; }
static const char *name_of(const void *named) { return ((const named_op *)named)->name; }
static size_t input_count(const void *named) { return op_of(named) ? op_of(named)->inputs : 1; }

static int input_type(const void *named, size_t index) {
    return op_of(named) ? op_of(named)->types[index] : ORT_TYPE_ANY;
}

static int input_need(const void *named, size_t index) {
    if (!op_of(named)) return ORT_PORT_VARIADIC;
    return index < op_of(named)->required ? ORT_PORT_REQUIRED : ORT_PORT_OPTIONAL;
}

static int least_inputs(const void *named) { return (void)named, 1; }
static int types_are_alike(const void *named) { return (void)named, false; }
static const char *provider(const void *named) { return (void)named, NULL; }
static size_t output_count(const void *named) { return (void)named, 1; }
static int output_type(const void *named, size_t index) { return (void)named, (void)index, ORT_TYPE_FLOAT; }
static int output_need(const void *named, size_t index) {
    return (void)named, (void)index, ORT_PORT_REQUIRED;
}
static int memory(const void *named, size_t index) { return (void)named, (void)index, ORT_MEMORY_DEFAULT; }

static ort_status create(const void *named, const void *api, const void *info, void **kernel) {
    return (void)api, create_chain(op_of(named), chosen, info, kernel);
}

static const ort_op FUNCTIONS = {
    .version = ORT_OP_VERSION,
    .GetName = name_of,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy_chain,
    .GetInputCharacteristic = input_need,
    .GetOutputCharacteristic = output_need,
    .GetInputMemoryType = memory,
    .GetVariadicInputMinArity = least_inputs,
    .GetVariadicInputHomogeneity = types_are_alike,
    .CreateKernelV2 = create,
    .KernelComputeV2 = run_chain,
};

enum { MOST_NAMES = 8 };

// It must outlive every session.
typedef struct {
    const char *name;
    const op *op;
    const char *op_names[MOST_NAMES];
    named_op ops[MOST_NAMES];
    void *made;
} domain;

static ort_status add_domain(void *options, domain *d) {
    if (!d->made) {
        void *made;
        ort_status status = ort.CreateCustomOpDomain(d->name, &made);
        for (int i = 0; !status && i < MOST_NAMES && d->op_names[i]; i++) {
            d->ops[i] = (named_op){FUNCTIONS, d->op_names[i], d->op};
            status = ort.CustomOpDomain_Add(made, &d->ops[i]);
        }
        if (status) return status;
        d->made = made;
    }
    return ort.AddCustomOpDomain(options, d->made);
}

// onnxruntime calls this for each SessionOptions, and loading.py lets one thread in at a time.
EA_EXPORT ort_status RegisterCustomOps(void *options, const ort_base *base) {
    static domain attention = {.name = "edgeattn", .op = &attention_op, .op_names = {"FusedAttention"}};
    static domain chain = {.name = "edgeattn.chain", .op_names = {"Chain"}};
    static domain linear = {
        .name = "edgeattn.linear",
        .op = &linear_op,
        .op_names = {"Linear", "NormedLinear", "LinearAdd", "NormedLinearAdd", "GatedLinear",
                     "NormedGatedLinear", "GatedLinearAdd", "NormedGatedLinearAdd"},
    };
    if (!attention.made) {
        const ort_function *table = base->GetApi(ORT_TABLE_VERSION);
#define LOOK_UP(slot, name, result, parameters) ort.name = (result(*) parameters)table[slot];
        ORT_FUNCTIONS(LOOK_UP)
    }
    ort_status status = add_domain(options, &attention);
    if (!status && chosen.isa) status = add_domain(options, &linear);
    if (!status && chosen.isa && chained) status = add_domain(options, &chain);
    return status;
}
