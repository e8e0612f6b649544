// The kernel of all our nodes: ops in order, with no onnxruntime in between. graph/chain.py describes the
// Chain node. Any other is a chain of one.
#include <stdlib.h>

#include "ops.h"

enum { NONE = -1, LINK_NUMBERS = 2 + MAX_INPUTS };

// Values are numbered: the node's inputs, then the result of each link.
typedef struct {
    const op *op;
    int64_t index, inputs[MAX_INPUTS];
    float epsilon;
    size_t last_reader;
    void *state;
    team_reads reads;
} link;

typedef struct {
    processor processor;
    size_t inputs, count;
    tensor *constants; // for each input
    link *links;
} chain;

struct result {
    void *context; // for the last link, whose result is the node's
    char *memory;
    tensor tensor;
};

static op_call call_of(const chain *c, const link *l) {
    return (op_call){.index = l->index, .epsilon = l->epsilon, .processor = c->processor, .state = l->state};
}

static ort_status set_input(op_call *call, const op *of, size_t index, const tensor *x) {
    call->in[index] = *x;
    return given(x) && x->type != of->types[index] ? refuse("an input of an edgeattn node has the wrong type")
                                                   : NULL;
}

// ---- Reading a node.

static void ignore(ort_status status) {
    if (status) ort.ReleaseStatus(status);
}

static ort_status read_link(chain *c, const op *only, const void *info) {
    if (!(c->links = calloc(1, sizeof *c->links))) return refuse("out of memory");
    link *l = c->links;
    *l = (link){.op = only, .index = NONE}, c->count = 1;
    for (size_t i = 0; i < MAX_INPUTS; i++) l->inputs[i] = i < c->inputs ? (int64_t)i : NONE;
    ignore(ort.KernelInfoGetAttribute_int64(info, "index", &l->index));
    ignore(ort.KernelInfoGetAttribute_float(info, "epsilon", &l->epsilon));
    return NULL;
}

static ort_status decode_links(chain *c, const int64_t *numbers, const float *epsilons) {
    static const op *const ops[] = {&attention_op, &linear_op, &rows_op};
    for (size_t at = 0; at < c->count; at++, numbers += LINK_NUMBERS) {
        if ((uint64_t)numbers[0] >= sizeof ops / sizeof *ops) return refuse("a Chain has an unknown op");
        c->links[at] = (link){.op = ops[numbers[0]], .index = numbers[1], .epsilon = epsilons[at]};
        for (size_t i = 0; i < MAX_INPUTS; i++) {
            const int64_t value = c->links[at].inputs[i] = numbers[2 + i];
            if (value < NONE || value >= (int64_t)(c->inputs + at))
                return refuse("a link of a Chain reads a value that nothing before it gives");
            if (value >= (int64_t)c->inputs) c->links[(size_t)value - c->inputs].last_reader = at;
        }
    }
    return NULL;
}

static ort_status read_links(chain *c, const void *info) {
    ort_status status = ort.KernelInfoGetAttributeArray_float(info, "epsilons", NULL, &c->count);
    if (status || !c->count) return status ? status : refuse("a Chain has no links");
    size_t size = c->count * LINK_NUMBERS;
    int64_t *numbers = calloc(size, sizeof *numbers);
    float *epsilons = calloc(c->count, sizeof *epsilons);
    c->links = calloc(c->count, sizeof *c->links);
    if (!numbers || !epsilons || !c->links) status = refuse("out of memory");
    if (!status) status = ort.KernelInfoGetAttributeArray_float(info, "epsilons", epsilons, &c->count);
    if (!status) status = ort.KernelInfoGetAttributeArray_int64(info, "links", numbers, &size);
    if (!status && size != c->count * LINK_NUMBERS) status = refuse("the links of a Chain are cut short");
    if (!status) status = decode_links(c, numbers, epsilons);
    free(numbers), free(epsilons);
    return status;
}

static ort_status read_constants(chain *c, const void *info) {
    if (!(c->constants = calloc(c->inputs + 1, sizeof *c->constants))) return refuse("out of memory");
    ort_status status = NULL;
    for (size_t i = 0; !status && i < c->inputs; i++) {
        const void *value = NULL;
        int is_constant = false;
        status = ort.KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value);
        if (!status && is_constant) status = read_tensor(value, &c->constants[i]);
    }
    return status;
}

static ort_status create_link(const chain *c, link *l) {
    op_call call = call_of(c, l);
    ort_status status = NULL;
    for (size_t i = 0; !status && i < l->op->inputs; i++) {
        if (l->inputs[i] == NONE && i < l->op->required) return refuse("a link of a Chain lacks an input");
        if (l->inputs[i] != NONE && l->inputs[i] < (int64_t)c->inputs)
            status = set_input(&call, l->op, i, &c->constants[l->inputs[i]]);
    }
    return status || !l->op->create ? status : l->op->create(&call, &l->state, &l->reads);
}

ort_status create_chain(const op *only, processor p, const void *info, void **kernel) {
    chain *c = calloc(1, sizeof *c);
    if (!c) return refuse("out of memory");
    c->processor = p;
    ort_status status = ort.KernelInfo_GetInputCount(info, &c->inputs);
    if (!status) status = only ? read_link(c, only, info) : read_links(c, info);
    if (!status) status = read_constants(c, info);
    for (size_t at = 0; !status && at < c->count; at++) status = create_link(c, &c->links[at]);
    if (status) destroy_chain(c);
    *kernel = status ? NULL : c;
    return status;
}

void destroy_chain(void *kernel) {
    chain *c = kernel;
    if (!c) return;
    for (size_t at = 0; c->links && at < c->count; at++)
        if (c->links[at].state) c->links[at].op->destroy(c->links[at].state);
    free(c->constants), free(c->links), free(c);
}

// ---- Running it.

ort_status make_output(const op_call *call, const int64_t *sizes, int rank, float **data) {
    struct result *r = call->result;
    if (r->context) {
        void *value, *out = NULL;
        ort_status status = ort.KernelContext_GetOutput(r->context, 0, sizes, (size_t)rank, &value);
        if (!status) status = ort.GetTensorMutableData(value, &out);
        *data = out;
        return status;
    }
    tensor *x = &r->tensor;
    *x = (tensor){.count = 1, .rank = rank, .type = ORT_TYPE_FLOAT};
    bool too_many = false;
    for (int axis = 0; axis < rank; axis++)
        too_many |= __builtin_mul_overflow(x->count, x->sizes[axis] = sizes[axis], &x->count);
    if (too_many || x->count > PTRDIFF_MAX / 8 || !(r->memory = malloc(4 * (size_t)x->count + ALIGNMENT)))
        return refuse("out of memory");
    x->data = aligned(r->memory), *data = (float *)aligned(r->memory);
    return NULL;
}

typedef struct {
    const chain *chain;
    void *context;
    tensor *variables;      // for each input
    struct result *results; // for each link
    ort_status status;
} run;

static const tensor *value_of(const run *r, int64_t value) {
    const chain *c = r->chain;
    if (value >= (int64_t)c->inputs) return &r->results[(size_t)value - c->inputs].tensor;
    return given(&c->constants[value]) ? &c->constants[value] : &r->variables[value];
}

static ort_status run_link(const run *r, size_t at, team *t) {
    const chain *c = r->chain;
    const link *l = &c->links[at];
    op_call call = call_of(c, l);
    call.parallel = t ? on_team : on_session_threads, call.parallel_context = t ? t : r->context;
    call.result = &r->results[at];
    if (t) team_expect(t, at + 1 < c->count ? &l[1].reads : NULL);
    ort_status status = NULL;
    for (size_t i = 0; !status && i < l->op->inputs; i++)
        if (l->inputs[i] != NONE) status = set_input(&call, l->op, i, value_of(r, l->inputs[i]));
    if (!status) status = l->op->run(&call);
    for (size_t i = 0; i < MAX_INPUTS; i++) {
        const int64_t maker = l->inputs[i] - (int64_t)c->inputs;
        if (maker >= 0 && c->links[maker].last_reader == at)
            free(r->results[maker].memory), r->results[maker].memory = NULL;
    }
    return status;
}

static void run_links(void *data, team *t) {
    run *r = data;
    for (size_t at = 0; !r->status && at < r->chain->count; at++) r->status = run_link(r, at, t);
}

ort_status run_chain(void *kernel, void *context) {
    const chain *c = kernel;
    run r = {c, context, malloc((c->inputs + 1) * sizeof(tensor)), calloc(c->count, sizeof(struct result)),
             NULL};
    if (!r.variables || !r.results) r.status = refuse("out of memory");
    for (size_t i = 0; !r.status && i < c->inputs; i++) {
        if (given(&c->constants[i])) continue;
        const void *value = NULL;
        r.variables[i] = (tensor){0};
        if (!(r.status = ort.KernelContext_GetInput(context, i, &value)))
            r.status = read_tensor(value, &r.variables[i]);
    }
    if (!r.status) {
        r.results[c->count - 1].context = context;
        // Any thread may lead a team, and Python must be entered on the one that holds the cache's lock.
        if (c->count > 1 && c->inputs && c->processor.threads > 1 && never_calls_python(value_of(&r, 0)))
            with_team(context, (size_t)c->processor.threads, run_links, &r);
        else
            run_links(&r, NULL);
    }
    for (size_t at = 0; r.results && at < c->count; at++) free(r.results[at].memory);
    free(r.variables), free(r.results);
    return r.status;
}
