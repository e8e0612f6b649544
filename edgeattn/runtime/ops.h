// What edgeattn's custom ops share.
//
//   ops.c      the entrance for onnxruntime, and its tensors and threads
//   chain.c    runs a node, which is one op or a chain of them
//   team.c     keeps onnxruntime's threads for the length of a chain
//   bridge.c, linear/, rows.c   the ops
#ifndef EDGEATTN_OPS_H
#define EDGEATTN_OPS_H

#include <stdbool.h>

#include "native.h"
#include "ort.h"
#include "team.h"

#define DECLARE(slot, name, result, parameters) result(*name) parameters;
extern struct ort_functions {
    ORT_FUNCTIONS(DECLARE)
} ort;

enum { MAX_RANK = 4, MAX_INPUTS = 8, ALIGNMENT = 64 };

typedef struct {
    const char *data;
    int64_t count, sizes[MAX_RANK];
    int rank, type; // ORT_TYPE_ANY for an input that the node lacks
} tensor;

// What Python chose for a session.
typedef struct {
    const struct linear_isa *isa;
    int64_t threads;
} processor;

// One run of an op. Its inputs have the op's types, and nothing else about them is checked yet.
typedef struct {
    tensor in[MAX_INPUTS];
    int64_t index; // these two are attributes
    float epsilon;
    processor processor;
    const void *state;
    ea_parallel *parallel;
    void *parallel_context;
    struct result *result;
} op_call;

typedef struct {
    size_t inputs, required;
    int types[MAX_INPUTS];
    // Optional. Its call has only the inputs that are constants. It notes those that each run streams.
    ort_status (*create)(const op_call *, void **state, team_reads *);
    ort_status (*run)(const op_call *);
    void (*destroy)(void *state);
} op;

extern const op attention_op, linear_op, rows_op;

static inline bool given(const tensor *x) { return x->type != ORT_TYPE_ANY; }
static inline ort_status refuse(const char *why) { return ort.CreateStatus(ORT_CODE_FAIL, why); }
static inline char *aligned(char *memory) { return memory + -(uintptr_t)memory % ALIGNMENT; }

ort_status read_tensor(const void *value, tensor *x); // NULL leaves x alone
ea_parallel on_session_threads;

// Every op has one output, of floats.
ort_status make_output(const op_call *, const int64_t *sizes, int rank, float **data);
// `only` is the node's op, or NULL for a Chain.
ort_status create_chain(const op *only, processor, const void *info, void **kernel);
ort_status run_chain(void *kernel, void *context);
void destroy_chain(void *kernel);

bool never_calls_python(const tensor *ticket);
// The named set, or for "" the fastest. NULL if this processor lacks it.
const struct linear_isa *find_linear_isa(const char *name);

#endif
