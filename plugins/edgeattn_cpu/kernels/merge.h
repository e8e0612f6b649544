// Two results over different keys become one, by log-sum-exp. task.h says in which order.
//
// Merging with a result over no keys changes no bit, but for the sign of a zero. So it makes no difference to
// a row that its tile or its task also visits keys that it does not see.

// new = fade * old + gain * added
typedef struct {
    float fade, gain;
} merge_factors;

INLINE floats merge_sums(floats old, floats added, merge_factors by) {
    return multiply_add(old, splat(by.fade), added * by.gain);
}

INLINE merge_factors merge_state(softmax_state *state, softmax_state added) {
    const ints odd = (lane_numbers() & 1) != 0;
    const floats peaks = (floats)(((ints)splat(state->peak) & ~odd) | ((ints)splat(added.peak) & odd));
    const floats peak = max_floats(splat(state->peak), splat(added.peak));
    const floats factors = exp2_floats(peaks - peak, false);
    *state = (softmax_state){peak[0], multiply_add_one(state->total, factors[0], added.total * factors[1])};
    return (merge_factors){factors[0], factors[1]};
}

// The result over no keys. A finite peak keeps (-inf) - (-inf) out of the loop.
static void clear(const cpu_pool *pool, int64_t rows, partial result) {
    for (int64_t row = 0; row < rows; row++) result.states[row] = (softmax_state){-FLT_MAX, 0};
    for (int64_t i = 0; i < rows * padded(pool->value_dim); i += LANES) store(result.sums + i, (floats){0});
}

static void merge(const cpu_pool *pool, int64_t rows, partial result, partial added) {
    const int64_t width = padded(pool->value_dim);
    for (int64_t row = 0; row < rows; row++) {
        const merge_factors by = merge_state(&result.states[row], added.states[row]);
        for (int64_t i = row * width; i < (row + 1) * width; i += LANES)
            store(result.sums + i, merge_sums(load(result.sums + i), load(added.sums + i), by));
    }
}

static void write_output(const task *t, const query_row *rows, partial result) {
    const cpu_binding *binding = t->binding;
    const int64_t dim = binding->pool->value_dim;
    for (int64_t row = 0; row < all_rows(t); row++) {
        const softmax_state state = result.states[row];
        double total = state.total;
        if (binding->sinks && total)
            total += exp2(binding->sinks[rows[row].head] * LOG2_E - rows[row].origin - state.peak);
        const float factor = (float)(1 / (total * binding->output_scale));
        if (binding->pool->rotates) rotate(result.sums + row * padded(dim), dim, true);
        const float *restrict sums = result.sums + row * padded(dim);
        float *restrict out = rows[row].out;
        // Adding 0 turns -0 into 0.
        for (int64_t i = 0; i < dim; i++) out[i] = total ? (sums[i] + 0) * factor : 0;
    }
}
