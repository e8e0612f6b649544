// Reading the caller's mask.

// A query head's row of the mask, or NULL. `query` counts within the task's sequence.
INLINE const char *mask_row(const task *t, int64_t query, int64_t head) {
    const ea_mask *mask = &t->call->mask;
    if (!mask->data) return NULL;
    return (const char *)mask->data + t->sequence * mask->sequence + head * mask->head + query * mask->query;
}

// Whether any of `count` keys is allowed: by a bool, or by an additive value that is not `floor` or less.
INLINE bool allows_any(const ea_mask *mask, const char *row, int64_t first, int64_t count, float floor) {
    const char *entries = row + first * mask->key;
    int any = 0;
    if (mask->additive && mask->key == sizeof(float))
        for (int64_t i = 0; i < count; i++) any |= !(((const float *)entries)[i] <= floor);
    else if (mask->additive)
        for (int64_t i = 0; i < count; i++) any |= !(*(const float *)(entries + i * mask->key) <= floor);
    else if (mask->key == 1)
        for (int64_t i = 0; i < count; i++) any |= entries[i];
    else
        for (int64_t i = 0; i < count; i++) any |= entries[i * mask->key];
    return any;
}

// `keys`, less those at either end that this row of the mask hides.
static range allowed_part(const ea_mask *mask, const char *row, range keys) {
    enum { RUN = 32 };
    while (keys.end - keys.first >= RUN && !allows_any(mask, row, keys.first, RUN, -INFINITY))
        keys.first += RUN;
    while (keys.first < keys.end && !allows_any(mask, row, keys.first, 1, -INFINITY)) keys.first++;
    while (keys.end - keys.first >= RUN && !allows_any(mask, row, keys.end - RUN, RUN, -INFINITY))
        keys.end -= RUN;
    while (keys.first < keys.end && !allows_any(mask, row, keys.end - 1, 1, -INFINITY)) keys.end--;
    return keys;
}

// The lowest float stays finite in base 2, so a row that has it everywhere is uniform, as in the reference.
INLINE float with_bias(float score, float bias) {
    const float lowest = -0x1.6p127f;
    return bias == -INFINITY ? bias : multiply_add_one(bias < lowest ? lowest : bias, (float)LOG2_E, score);
}

// `scores` starts at key `first`.
static void apply_mask(float *restrict scores, const ea_mask *mask, const char *row, int64_t first,
                       int64_t count) {
    const char *entries = row + first * mask->key;
    if (mask->additive && mask->key == sizeof(float))
        for (int64_t i = 0; i < count; i++) scores[i] = with_bias(scores[i], ((const float *)entries)[i]);
    else if (mask->additive)
        for (int64_t i = 0; i < count; i++)
            scores[i] = with_bias(scores[i], *(const float *)(entries + i * mask->key));
    else if (mask->key == 1)
        for (int64_t i = 0; i < count; i++) scores[i] = entries[i] ? scores[i] : -INFINITY;
    else
        for (int64_t i = 0; i < count; i++) scores[i] = entries[i * mask->key] ? scores[i] : -INFINITY;
}
