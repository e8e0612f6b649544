// A model's program, as edgeattn/program/ops.py defines it. encoding.py declares the cpu_* structs for
// ctypes.
//
//   program.c       runs the ops in order
//   linear.c        a MatMul: the norm before its matmul, and the epilogue after
//   elementwise.h   norms and activations, written once and compiled once per instruction set
//
// Nothing here allocates or checks: executable.py has done both.
#ifndef EDGEATTN_PROGRAM_H
#define EDGEATTN_PROGRAM_H

#include "matmul.h"
#include "threads.h"

typedef enum { GATHER, MATMUL, NORM, ELEMENTWISE, JOIN, ATTEND } op_kind;
typedef enum { IDENTITY, RELU, SIGMOID, TANH, SILU, GELU, GELU_TANH } function_name;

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
    cpu_tensor out, x, times,
        residual; // a Gather's x holds its indices, as int64. `out` may lie where `residual` does
    const cpu_part *parts;
    int64_t part_count;
    const float *gain, *bias; // NULL for none
    cpu_activation activation;
    double epsilon;
    int64_t size, columns, centered; // of the norm. A MatMul's size is 0 if it has none
    int64_t gated;
    int64_t attending, layer;
} cpu_op;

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
    char *scratch;   // `cpu_linear_scratch_bytes`, for the MatMul that needs most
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

#endif
