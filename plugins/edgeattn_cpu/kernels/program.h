// A model's program, as edgeattn/program/ops.py defines it. encoding.py declares the cpu_* structs for
// ctypes.
//
//   program.c       runs the ops in order
//   linear.c        a MatMul: the norm before its matmul, and the epilogue after
//   recurrent.c     a Convolve and a DeltaRule
//   elementwise.h   norms and activations, written once and compiled once per instruction set
//   recurrent.h     likewise, the convolution and the delta rule
//
// Nothing here allocates or checks: executable.py has done both.
#ifndef EDGEATTN_PROGRAM_H
#define EDGEATTN_PROGRAM_H

#include "matmul.h"
#include "threads.h"

typedef enum { GATHER, MATMUL, NORM, ELEMENTWISE, JOIN, ATTEND, CONVOLVE, DELTA_RULE } op_kind;
typedef enum { IDENTITY, RELU, SIGMOID, TANH, SILU, GELU, GELU_TANH } function_name;
enum { MAX_TAPS = 16, MAX_STATE_DIM = 256 };

// after * function(before * x)
typedef struct {
    int64_t function;
    float before, after;
} cpu_activation;

// An op's result: float32 (rows, width). What differs from step to step is in the step's tables.
typedef struct {
    int64_t buffer, count; // indices into `buffers` and `counts`
    int64_t width;         // 0 for no tensor
} cpu_tensor;

// One of a MatMul's matrices, a Gather's sources or a Join's parts.
typedef struct {
    const cpu_matrix *matrix; // or else
    cpu_tensor tensor;
    int64_t first, end; // Join
} cpu_part;

typedef struct {
    int64_t kind;
    // A Gather's x holds its indices, as int64. `out` may lie where `residual` does.
    cpu_tensor out, x, times, gates, residual;
    const cpu_part *parts;
    int64_t part_count;
    const float *gain, *bias; // NULL for none
    cpu_activation activation;
    double epsilon;
    int64_t size, columns, centered; // of the norm. A MatMul's size is 0 if it has none
    int64_t gated;
    int64_t attending, layer, shared;
    int64_t state_at; // in a slot, in floats
    const float *weights, *decay_scale, *decay_bias;
    int64_t taps, key_heads, value_heads, key_dim, value_dim;
    double scale;
} cpu_op;

// One sequence's part in a step's recurrent ops.
typedef struct {
    int64_t first_row, tokens;
    const float *source; // the slot with its states, or NULL for zeros
    float *target;
} cpu_transition;

// Attentions that differ only in their layer. The op fills in that, and the call's rows.
typedef struct {
    cpu_binding binding;
    ea_call call;
} cpu_attending;

typedef struct {
    const cpu_isa *isa;
    int64_t threads;
    double call_seconds; // a call starts no op after this long
    const cpu_op *ops;
    int64_t op_count;
    float *const *buffers;
    const int64_t *counts;
    const cpu_transition *transitions;
    int64_t transition_count;
    char *scratch;   // `cpu_step_scratch_bytes`, for the op that needs most
    double *seconds; // for each op, or NULL
    int64_t done;    // the ops that have run
} cpu_step;

// Rows of floats. NULL leaves a term out.
typedef struct {
    const float *data;
    int64_t stride;
} strided;

// out = activation(x + x_bias - center) * (times + times_bias) * gain + bias + residual
typedef struct {
    int64_t rows, columns;
    strided x, times, residual;
    const float *x_bias, *times_bias, *gain, *bias;
    float center;
    cpu_activation activation;
    float *out;
    int64_t out_stride;
} elementwise_call;

// A norm makes (x - center) * scale.
typedef struct {
    float center, scale;
} moments;

struct elementwise_kernels {
    moments (*measure)(const float *x, int64_t count, bool centered, float epsilon);
    void (*apply)(const elementwise_call *);
};

// out = the sum over the taps of weights[tap] * rows[tap]
typedef struct {
    int64_t taps, columns;
    const float *rows[MAX_TAPS];
    strided weights;
    float *out;
} convolve_call;

// What a token does to one head. The kernel reads queries and keys as they are, so their norms are in here.
typedef struct {
    float decay;
    float recall, write; // the decay and beta, each over the key's length
    float read;          // the scale, over the query's length
} delta_gates;

// One head of one sequence. Strides lead from token to token.
typedef struct {
    int64_t tokens, key_dim, value_dim;
    const float *q, *k, *v;
    const delta_gates *gates;
    const float *source; // (key_dim, value_dim), or NULL for zeros
    float *target, *out;
    int64_t x_stride, gates_stride, out_stride;
} delta_call;

struct recurrent_kernels {
    void (*convolve)(const convolve_call *);
    void (*delta_rule)(const delta_call *);
};

static inline float *row_of(const cpu_step *step, cpu_tensor x, int64_t row, int64_t column) {
    return x.width ? step->buffers[x.buffer] + row * x.width + column : NULL;
}

static inline strided rows_from(const cpu_step *step, cpu_tensor x, int64_t row, int64_t column) {
    return (strided){row_of(step, x, row, column), x.width};
}

static inline const float *from_column(const float *vector, int64_t column) {
    return vector ? vector + column : NULL;
}

static inline int64_t row_count(const cpu_step *step, const cpu_op *op) {
    return step->counts[op->out.count];
}

// How many tasks an op is cut into that works row by row, on so many floats in all.
static inline int64_t row_tasks(const cpu_step *step, int64_t rows, int64_t width) {
    enum { TASK_FLOATS = 4096, TASKS_A_THREAD = 4 };
    return min64(min64(rows, ceil_div(rows * width, TASK_FLOATS)), TASKS_A_THREAD * step->threads);
}

static inline span part_of(int64_t count, int64_t part, int64_t parts) {
    return (span){count * part / parts, count * (part + 1) / parts};
}

// An op of a step, as the context of a task or a forecast.
typedef struct {
    const cpu_step *step;
    const cpu_op *op;
} step_op;

void run_linear(const cpu_step *, const cpu_op *, forecast next);
void predict_linear(const void *matmul, int64_t thread, upcoming_reads *); // `matmul` is a step_op
int64_t linear_scratch_bytes(const cpu_step *, const cpu_op *);
void run_convolve(const cpu_step *, const cpu_op *, forecast next);
void run_delta_rule(const cpu_step *, const cpu_op *, forecast next);

#endif
