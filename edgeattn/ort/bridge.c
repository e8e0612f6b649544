// Run a FusedAttention node on its session's backend.
//
// A graph is untrusted, and kernels check nothing. So all that a node says is checked here, against
// what bridge.py set up from the manifest and against the step that the backend was given.
#include <stdatomic.h>
#include <string.h>

#include "bridge.h"

// The sizes of a node's inputs. `queries` and `appended` count the tokens of one row of the batch.
typedef struct {
    int64_t batch, queries, appended;
} ea_sizes;

// What the backend expects of the nodes that share a cache. Python sets it when it plans a step.
typedef struct {
    ea_sizes sizes;
    int64_t keys;   // of the longest sequence
    int64_t native; // whether the nodes may go through their bindings
} ea_planned;

typedef struct {
    ea_attend *attend;
    const void *binding;
    const ea_planned *planned;
    int64_t heads, kv_heads, head_dim, value_dim, pairs, interleaved, packed;
} ea_node;

// One session. A callback sets `done` last, because ctypes hides its exceptions.
typedef struct {
    const ea_node *nodes;
    int64_t count;
    void (*plan)(int64_t index, const ea_sizes *sizes); // NULL if each step is planned before its run
    void (*attend)(int64_t index, const ea_call *call);
    int64_t done;
    int64_t running;
    const char *failure; // what the bridge or a native backend objected to
    int64_t failed_node;
} ea_session;

// ---- Sessions: a ticket is a random number, whose low bits are a place in this table.

enum { PLACES = 1 << 12 };
static struct {
    _Atomic int64_t ticket;
    ea_session *session;
} places[PLACES];

EA_EXPORT bool ea_open(ea_session *session, int64_t ticket) {
    int64_t vacant = 0;
    if (ticket <= 0 || !atomic_compare_exchange_strong(&places[ticket % PLACES].ticket, &vacant, -1))
        return false;
    places[ticket % PLACES].session = session;
    places[ticket % PLACES].ticket = ticket;
    return true;
}

EA_EXPORT void ea_close(int64_t ticket) {
    if (ticket > 0) atomic_compare_exchange_strong(&places[ticket % PLACES].ticket, &ticket, 0);
}

static ea_session *session_of(const tensor *x) {
    const int64_t ticket = x->count == 1 ? *(const int64_t *)x->data : 0;
    if (ticket <= 0 || places[ticket % PLACES].ticket != ticket) return NULL;
    ea_session *session = places[ticket % PLACES].session;
    return session->running ? session : NULL;
}

// ---- A node's inputs.

static const int64_t MAX_ROWS = 1 << 30;

// Whether x is (batch, tokens, heads * dim) or (batch, tokens, heads, dim).
static bool has_shape(const tensor *x, int64_t batch, int64_t tokens, int64_t heads, int64_t dim) {
    if (x->rank < 3 || x->sizes[0] != batch || x->sizes[1] != tokens) return false;
    return x->rank == 3 ? x->sizes[2] == heads * dim : x->sizes[2] == heads && x->sizes[3] == dim;
}

static ea_rows rows(const char *data, int64_t heads, int64_t dim) {
    return (ea_rows){data, heads * dim * (int64_t)sizeof(float), dim * (int64_t)sizeof(float)};
}

static const char *describe_rows(const ea_node *node, const tensor *in, ea_sizes *sizes, ea_call *call) {
    int64_t batch = in[Q].sizes[0], queries = in[Q].sizes[1];
    int64_t appended = node->packed ? queries : in[K].given ? in[K].sizes[1] : 0;
    int64_t heads = node->heads + (node->packed ? 2 * node->kv_heads : 0);
    if (!has_shape(&in[Q], batch, queries, heads, node->head_dim))
        return "the queries do not have the heads that the manifest gives";
    if (batch > MAX_ROWS || queries > MAX_ROWS || appended > MAX_ROWS || batch * queries > MAX_ROWS ||
        batch * appended > MAX_ROWS)
        return "there are more than 2^30 tokens";
    call->q = call->k = call->v = rows(in[Q].data, heads, node->head_dim);
    if (node->packed && in[Q].count) {
        call->k.data = in[Q].data + node->heads * call->q.head;
        call->v.data = in[Q].data + (node->heads + node->kv_heads) * call->q.head;
    } else if (!node->packed && (in[K].given || in[V].given)) {
        if (!has_shape(&in[K], batch, appended, node->kv_heads, node->head_dim) ||
            !has_shape(&in[V], batch, appended, node->kv_heads, node->value_dim))
            return "the keys and values do not match the queries in batch or heads, or each other in length";
        call->k = rows(in[K].data, node->kv_heads, node->head_dim);
        call->v = rows(in[V].data, node->kv_heads, node->value_dim);
    }
    *sizes = (ea_sizes){batch, queries, appended};
    call->queries = batch * queries, call->appended = batch * appended;
    return NULL;
}

static const char *describe_rotation(const ea_node *node, const tensor *in, ea_call *call) {
    if (!node->pairs) return NULL;
    if (call->queries != call->appended || in[COS].count != call->queries * node->pairs ||
        in[SIN].count != in[COS].count)
        return "RoPE does not have one row of angles for each token";
    call->rotation = (ea_rotation){(const float *)in[COS].data, (const float *)in[SIN].data, node->pairs,
                                   node->interleaved};
    return NULL;
}

// Most batches have no padding, and kernels are faster with no mask.
static bool changes_nothing(const tensor *mask, bool additive) {
    if (!additive) return !mask->count || !memchr(mask->data, false, (size_t)mask->count);
    for (int64_t at = 0; at < mask->count; at++) {
        float added;
        memcpy(&added, mask->data + at * sizeof added, sizeof added);
        if (added != 0) return false;
    }
    return true;
}

static const char *describe_mask(const ea_node *node, const tensor *in, ea_call *call) {
    const tensor *x = in[BIAS].given ? &in[BIAS] : &in[MASK];
    if (!x->given) return NULL;
    const ea_planned *planned = node->planned;
    int64_t full[MAX_RANK] = {planned->sizes.batch, node->heads, planned->sizes.queries, planned->keys};
    int64_t strides[MAX_RANK], stride = in[BIAS].given ? sizeof(float) : 1;
    for (int axis = MAX_RANK - 1; axis >= 0; axis--) {
        if (x->rank != MAX_RANK || (x->sizes[axis] != 1 && x->sizes[axis] != full[axis]))
            return "the mask does not broadcast to (batch, heads, queries, keys)";
        strides[axis] = x->sizes[axis] == 1 ? 0 : stride;
        stride *= x->sizes[axis];
    }
    if (!changes_nothing(x, in[BIAS].given))
        call->mask = (ea_mask){x->data, in[BIAS].given, strides[0], strides[1], strides[2], strides[3]};
    return NULL;
}

// ---- Running a node.

static bool is_planned(const ea_node *node, const ea_sizes *sizes) {
    return !memcmp(&node->planned->sizes, sizes, sizeof *sizes);
}

static const char RAISED[] = "an exception was raised in Python";

static const char *prepare(ea_session *session, int64_t index, const tensor *in, ea_call *call) {
    if (index < 0 || index >= session->count) return "the manifest has no such node";
    const ea_node *node = &session->nodes[index];
    ea_sizes sizes;
    const char *failure = describe_rows(node, in, &sizes, call);
    if (failure || (failure = describe_rotation(node, in, call))) return failure;
    if (!is_planned(node, &sizes) && session->plan) {
        session->done = false;
        session->plan(index, &sizes);
        if (!session->done) return RAISED;
    }
    if (!is_planned(node, &sizes)) return "its tokens are not those of the step";
    return describe_mask(node, in, call);
}

static const char *attend(ea_session *session, int64_t index, const ea_call *call) {
    const ea_node *node = &session->nodes[index];
    if (node->attend && node->planned->native) return node->attend(node->binding, call);
    session->done = false;
    session->attend(index, call);
    return session->done ? NULL : RAISED;
}

ort_status run_attention(const node_run *run) {
    const tensor *in = run->in;
    ea_session *session = session_of(&in[TICKET]);
    if (!session) return refuse("FusedAttention runs only in the session that edgeattn made");

    ea_call call = {.parallel = on_session_threads, .parallel_context = run->context};
    const char *failure = prepare(session, run->index, in, &call);
    if (!failure) {
        const ea_node *node = &session->nodes[run->index];
        int64_t sizes[] = {in[Q].sizes[0], in[Q].sizes[1], node->heads * node->value_dim};
        ort_status status = make_output(run->context, sizes, &call.out);
        if (status) return status;
        failure = attend(session, run->index, &call);
    }
    if (!failure) return NULL;
    session->failure = failure, session->failed_node = run->index;
    return refuse(failure);
}
