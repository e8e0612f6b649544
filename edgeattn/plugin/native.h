// How a graph's fused node calls a native backend, with no Python in between. Provisional.
// native.py declares the same structs for ctypes.
#ifndef EDGEATTN_NATIVE_H
#define EDGEATTN_NATIVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EA_EXPORT __declspec(dllexport)
#else
#define EA_EXPORT __attribute__((visibility("default")))
#endif

// float32 (tokens, heads, dim), sequences end to end. Strides count bytes; channels are adjacent.
typedef struct {
    const void *data;
    int64_t token, head;
} ea_rows;

// (sequences, heads, queries, keys), as AttentionSpec.mask. Strides count bytes, and 0 broadcasts.
typedef struct {
    const void *data; // NULL for none
    int64_t additive; // float32 if set, and otherwise one byte of bool
    int64_t sequence, head, query, key;
} ea_mask;

// The angles of the step's tokens, as AttentionSpec.rotation: contiguous (tokens, pairs).
typedef struct {
    const float *cos, *sin; // NULL for none
    int64_t pairs, interleaved;
} ea_rotation;

// Calls work(data, worker) once for each worker below `workers`, and returns when all have.
// The calls may or may not run at the same time, so none may wait for another.
typedef void ea_work(void *data, size_t worker);
typedef void ea_parallel(void *context, ea_work *work, void *data, size_t workers);

// What differs from one call to the next. The caller has checked each shape against the spec.
typedef struct {
    int64_t queries, appended; // rows of q and out; rows of k and v
    ea_rows q, k, v;
    float *out; // contiguous (queries, heads, value_dim)
    ea_mask mask;
    ea_rotation rotation;
    ea_parallel *parallel; // NULL lets the backend use threads of its own
    void *parallel_context;
} ea_call;

// Append, then attend, under the plan that the pool last entered. Returns NULL, or a static message.
// Calls come one at a time, but on any of the session's threads.
typedef const char *ea_attend(const void *binding, const ea_call *call);

#endif
