// Gather along axis 1 of (1, tokens, width), with which a decoder drops the tokens that need no logits.
#include <string.h>

#include "ops.h"

static ort_status run(const op_call *call) {
    const tensor *x = &call->in[0], *rows = &call->in[1];
    if (x->rank != 3 || x->sizes[0] != 1 || rows->rank != 1)
        return refuse("the wanted rows are not a list, or the tokens are not in one row");
    const int64_t *wanted = (const int64_t *)rows->data, width = x->sizes[2];
    float *out;
    ort_status status = make_output(call, (int64_t[]){1, rows->count, width}, 3, &out);
    for (int64_t i = 0; !status && width && i < rows->count; i++) {
        if (wanted[i] < 0 || wanted[i] >= x->sizes[1]) return refuse("a wanted row is not among the tokens");
        memcpy(out + i * width, (const float *)x->data + wanted[i] * width, (size_t)width * sizeof *out);
    }
    return status;
}

const op rows_op = {.inputs = 2, .required = 2, .types = {ORT_TYPE_FLOAT, ORT_TYPE_INT64}, .run = run};
