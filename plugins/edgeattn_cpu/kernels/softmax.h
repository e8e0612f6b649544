// A tile's scores become weights, and each row's softmax over the block is merged into its state.

// The keys of `within` that causality and the window leave to a row. Both count from the block's first.
INLINE range visible(const query_row *row, const block *b, range within) {
    const int64_t first = min64(max64(row->first_key - b->first, within.first), within.end);
    return (range){first, max64(first, min64(row->end_key - b->first, within.end))};
}

// Softcap, ALiBi and the mask, then -inf for whatever else the row must not see in the whole `panels`.
INLINE void adjust_scores(const task *work, const tile *t, const query_row *row, float *scores,
                          range panels) {
    if (work->binding->softcap) {
        const float cap = (float)(work->binding->softcap * LOG2_E), inverse = 1 / cap;
        for (int64_t i = panels.first; i < panels.end; i += LANES)
            store(scores + i, cap * tanh_floats(load(scores + i) * inverse));
    }
    if (row->slope) {
        for (int64_t i = panels.first; i < panels.end; i += LANES) {
            const ints distance = lane_numbers() + (int32_t)(t->block->first + i - row->slope_origin);
            store(scores + i, multiply_add(splat(row->slope), to_floats(distance), load(scores + i)));
        }
    }
    const range seen = visible(row, t->block, t->keys);
    if (row->mask)
        apply_mask(scores + seen.first, &work->call->mask, row->mask, t->block->first + seen.first,
                   seen.end - seen.first);
    for (int64_t i = panels.first; i < seen.first; i++) scores[i] = -INFINITY;
    for (int64_t i = seen.end; i < panels.end; i++) scores[i] = -INFINITY;
}

INLINE floats highest_in(const float *scores, range panels, float so_far) {
    floats highest[PANEL_VECTORS];
    UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++) highest[j] = splat(so_far);
    for (int64_t i = panels.first; i < panels.end; i += PANEL)
        UNROLLED_FOR (int j = 0; j < PANEL_VECTORS; j++)
            highest[j] = max_floats(load(scores + i + j * LANES), highest[j]);
    UNROLLED_FOR (int j = 1; j < PANEL_VECTORS; j++) highest[0] = max_floats(highest[j], highest[0]);
    return highest[0];
}

// Scores become 2^(score - peak). Returns their total. So that memory does not idle meanwhile, it makes a
// start on the values of the next block.
INLINE float exponentiate(const tile *t, int row, range panels, float peak, bool prefetching) {
    enum { LINES = 2, BYTES_A_KEY = LINES * 64 / LANES };
    const cpu_slab *shape = t->block->shape;
    float *scores = t->at.scores + row * BLOCK_KEYS;
    floats total = {0};
    for (int64_t i = panels.first; i < panels.end; i += LANES) {
        const int64_t ahead = shape->values_at + (row * BLOCK_KEYS + i) * BYTES_A_KEY;
        if (prefetching && ahead < shape->bytes)
            UNROLLED_FOR (int line = 0; line < LINES; line++) prefetch(t->block->ahead[0], ahead + line * 64);
        const floats weight = exp2_floats(load(scores + i) - peak, false);
        total += weight;
        store(scores + i, weight);
    }
    return sum_of_lanes(total);
}

// The same, with each value's scale folded into its weight, so that values need no converting at all.
// With each panel it prefetches `lines` of what the matmuls leave.
INLINE float exponentiate_scaled(element_type type, const tile *t, int row, range panels, float peak,
                                 int64_t lines, float *largest) {
    const cpu_slab *shape = t->block->shape;
    float *scores = t->at.scores + row * BLOCK_KEYS;
    floats total = {0};
    bits heaviest = {0};
    for (int64_t i = panels.first, page = page_of(shape, i); i < panels.end; page++) {
        const int64_t first = page * shape->page_size, stop = min64(panels.end, first + shape->page_size);
        const char *scales = find_floats(type, t->block->slabs[page], shape, VALUE_SCALES);
        int64_t ahead = paced(INT8, shape->values_at) + row * shape->page_size / PANEL * lines * 64;
        for (; i < stop; i += PANEL) {
            for (int64_t line = 0; line < lines; line++, ahead += 64) prefetch(t->block->ahead[page], ahead);
            UNROLLED_FOR (int j = 0; j < PANEL; j += LANES) {
                const floats weight = exp2_floats(load(scores + i + j) - peak, true);
                const floats scaled =
                    keep_where(weight != 0, weight * load_floats(type, scales, i - first + j));
                total += weight;
                heaviest = max_bits(heaviest, reach_of_weights(scaled));
                store(scores + i + j, scaled);
            }
        }
    }
    *largest = largest_magnitude(heaviest);
    return sum_of_lanes(total);
}

// Each stage runs over all rows before the next starts: rows do not depend on each other, so one's
// reduction across lanes overlaps with the next one's loop.
INLINE void softmax_as(bool aged, const task *work, tile *t) {
    const range panels = {t->keys.first & -PANEL, padded(t->keys.end)};
    const cpu_slab *shape = t->block->shape;
    const bool scaled = aged || shape->type == INT8;
    const bool prefetching = t->block->ahead[0] != t->block->slabs[0];
    const int64_t left_over = shape->bytes - paced(INT8, shape->floats_at);
    const int64_t lines = prefetching ? ceil_div(left_over, t->rows * shape->page_size / PANEL * 64) : 0;
    float peaks[TILE_ROWS], largest[TILE_ROWS];

    for (int i = 0; i < t->rows; i++) {
        float *scores = t->at.scores + i * BLOCK_KEYS;
        adjust_scores(work, t, &t->at.rows[i], scores, panels);
        // In place, values are added straight to the sums, so the weights must share the sums' peak.
        const float least = work->in_place ? t->at.result.states[i].peak : -FLT_MAX;
        peaks[i] = max_of_lanes(highest_in(scores, panels, least));
    }
    for (int i = 0; i < t->rows; i++) {
        const float total = aged     ? exponentiate_scaled(INT4, t, i, panels, peaks[i], lines, &largest[i])
                            : scaled ? exponentiate_scaled(INT8, t, i, panels, peaks[i], lines, &largest[i])
                                     : exponentiate(t, i, panels, peaks[i], prefetching);
        t->factors[i] = merge_state(&t->at.result.states[i], (softmax_state){peaks[i], total});
    }
    for (int i = 0; scaled && i < t->rows; i++) {
        const int64_t first = i * BLOCK_KEYS + panels.first;
        t->weights[i] = quantize((operand *)t->at.weight_operands + first, t->at.scores + first,
                                 panels.end - panels.first, largest[i], WEIGHT_STEPS, VALUE_BIAS || aged);
    }
}

// Apart, so that the other types do not pay for the sum of the weights that 4-bit codes need.
static void softmax(const task *work, tile *t) { softmax_as(false, work, t); }
static void softmax_aged(const task *work, tile *t) { softmax_as(true, work, t); }
