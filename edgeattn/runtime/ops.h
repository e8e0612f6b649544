// What edgeattn's custom ops share: onnxruntime's functions, its tensors and its threads.
#ifndef EDGEATTN_OPS_H
#define EDGEATTN_OPS_H

#include <stdbool.h>

#include "native.h"
#include "ort.h"

#define DECLARE(slot, name, result, parameters) result(*name) parameters;
extern struct ort_functions {
    ORT_FUNCTIONS(DECLARE)
} ort;

enum { MAX_RANK = 4 };

typedef struct {
    bool given;
    const char *data;
    size_t rank;
    int64_t sizes[MAX_RANK], count;
} tensor;

// These leave x alone for an optional input that the node lacks.
ort_status read_tensor(const void *value, tensor *x);
ort_status read_input(const void *context, size_t index, tensor *x);
ort_status make_output(void *context, const int64_t *sizes, size_t rank, float **data);
ea_parallel parallel;

// Each has one output, of floats. ops.c fills in the fields that are the same for all.
extern const ort_op attention_op, linear_op;
bool has_linear_kernels(void);

#endif
