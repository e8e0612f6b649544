// The bridge is one custom op of onnxruntime, edgeattn.FusedAttention. graph/manifest.py describes the node.
//
//   ort.h         onnxruntime's C interface
//   custom_op.c   registers the op, and reads a node's tensors
//   bridge.c      checks them, and calls the backend
#ifndef EDGEATTN_BRIDGE_H
#define EDGEATTN_BRIDGE_H

#include <stdbool.h>

#include "native.h"
#include "ort.h"

enum { TICKET, Q, K, V, MASK, BIAS, COS, SIN, INPUTS };
enum { MAX_RANK = 4 };

typedef struct {
    const char *data; // may be NULL if there are no elements
    int64_t count, sizes[MAX_RANK];
    int rank;
    bool given; // an input that the node lacks is all zeros
} tensor;

// One run of a node. Its inputs have the right types, and nothing else about them is checked yet.
typedef struct {
    int64_t index; // among the manifest's attentions
    tensor in[INPUTS];
    void *context; // onnxruntime's
} node_run;

// In bridge.c.
ort_status run_attention(const node_run *);

// In custom_op.c.
ort_status refuse(const char *why);
ort_status make_output(void *context, const int64_t sizes[3], float **data);
ea_parallel on_session_threads;

#endif
