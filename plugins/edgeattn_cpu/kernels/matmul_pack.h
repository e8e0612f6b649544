// Weights into the layout that matmul.h draws, and back.

enum {
    ROW_VECTORS = 4, // of outputs, in the tile of one row
    ROW_PANELS = ROW_VECTORS / PANEL_VECTORS,
};

// Where a panel's parts start.
typedef struct {
    char *values, *scales;
    uint8_t *zeros;
} packed_panel;

INLINE packed_panel panel_at(const cpu_matrix *m, int64_t panel) {
    const int64_t panels = ceil_div(m->outputs, PANEL), each = is_quantized(m) ? block_count(m) * PANEL : 0;
    const int64_t stream = panel % ROW_PANELS;
    const int64_t index = stream * (panels / ROW_PANELS) + min64(stream, panels % ROW_PANELS) + panel / ROW_PANELS;
    char *scales = m->data + panels * panel_bytes(m), *zeros = scales + panels * each * m->scale_bytes;
    return (packed_panel){m->data + index * panel_bytes(m), scales + index * each * m->scale_bytes,
                          (uint8_t *)zeros + index * each * m->has_zeros};
}

static void add_reads(const cpu_matrix *m, span outputs, upcoming_reads *reads) {
    const span panels = {outputs.first / PANEL, ceil_div(outputs.end, PANEL)};
    for (int64_t panel = panels.first; panel < min64(panels.first + ROW_PANELS, panels.end); panel++) {
        const packed_panel start = panel_at(m, panel);
        const int64_t count = ceil_div(panels.end - panel, ROW_PANELS);
        add_read(reads, start.values, count * panel_bytes(m));
        if (is_quantized(m)) add_read(reads, start.scales, count * block_count(m) * PANEL * m->scale_bytes);
    }
}

// The bytes of one output that lie together.
INLINE int unit_bytes(int64_t width, bool int8) { return width == 16 ? 2 : int8 ? UNIT : 4; }

INLINE bool is_signed(int64_t width, bool int8) { return int8 && width & SIGNED_WIDTHS; }

// What is flipped in each byte to make its codes signed.
INLINE int sign_bits(const cpu_matrix *m) {
    return !is_signed(m->bits, m->int8_activations) ? 0 : m->bits == 4 ? 0x88 : 0x80;
}

static bool fit_float16(const float *scales, int64_t count) {
    ints changed = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        floats x = {0};
        uint16_t halves[LANES];
        if (i + LANES <= count)
            x = load(scales + i);
        else
            memcpy(&x, scales + i, (size_t)(count - i) * sizeof(float));
        store_halves(halves, x);
        changed |= load_halves(halves) != x;
    }
    return sum_of_lanes(to_floats(changed)) == 0;
}

// [output][unit] to [unit][16 outputs]. Outputs from `count` on, and bytes from `have` to `want`, are zeros.
INLINE void interleave(int unit, const char *from, int64_t stride, int64_t count, int64_t have, int64_t want,
                       char *to) {
    int64_t done = 0;
    for (; count == PANEL && done + unit <= have; done += unit)
        UNROLLED_FOR (int c = 0; c < PANEL; c++)
            memcpy(to + done * PANEL + c * unit, from + c * stride + done, unit);
    memset(to + done * PANEL, 0, (size_t)(want - done) * PANEL);
    for (int64_t c = 0; c < count; c++)
        for (int64_t i = done; i < have; i++)
            to[i / unit * unit * PANEL + c * unit + i % unit] = from[c * stride + i];
}

static void pack(const cpu_matrix *m, const cpu_weights *from, span outputs) {
    const int64_t have = ceil_div(m->inputs * m->bits, 8), want = panel_bytes(m) / PANEL;
    for (int64_t first = outputs.first; first < outputs.end; first += PANEL) {
        const int64_t skipped = first - outputs.first, count = min64(PANEL, outputs.end - first);
        const packed_panel to = panel_at(m, first / PANEL);
        const char *values = from->values + skipped * from->stride;
        switch (unit_bytes(m->bits, m->int8_activations)) {
        case 2: interleave(2, values, from->stride, count, have, want, to.values); break;
        case 4: interleave(4, values, from->stride, count, have, want, to.values); break;
        default: interleave(UNIT, values, from->stride, count, have, want, to.values);
        }
        if (!is_quantized(m)) continue;
        const char flipped = (char)sign_bits(m);
        for (int64_t i = 0; flipped && i < want * PANEL; i++) to.values[i] ^= flipped;

        const int64_t blocks = block_count(m);
        for (int64_t b = 0; b < blocks; b++) {
            float scales[PANEL] = {0};
            for (int64_t c = 0; c < count; c++) scales[c] = from->scales[(skipped + c) * blocks + b];
            UNROLLED_FOR (int c = 0; c < PANEL; c += LANES) {
                char *at = to.scales + (b * PANEL + c) * m->scale_bytes;
                m->scale_bytes == 2 ? store_halves(at, load(scales + c))
                                    : store((float *)at, load(scales + c));
            }
        }
        if (m->has_zeros)
            interleave(1, (const char *)from->zeros + skipped * blocks, blocks, count, blocks, blocks,
                       (char *)to.zeros);
    }
}

INLINE float float_at(const char *floats_or_halves, int64_t size, int64_t index) {
    if (size == 4) return ((const float *)floats_or_halves)[index];
    return load_halves(floats_or_halves + 2 * (index & -LANES))[index & (LANES - 1)];
}

static void dequantize(const cpu_matrix *m, int64_t output, float *to) {
    const packed_panel p = panel_at(m, output / PANEL);
    const int64_t c = output % PANEL, width = m->bits, unit = unit_bytes(m->bits, m->int8_activations);
    if (!is_quantized(m)) {
        for (int64_t k = 0; k < m->inputs; k++) to[k] = float_at(p.values, width / 8, k * PANEL + c);
        return;
    }
    for (int64_t b = 0, k = 0; k < m->inputs; b++) {
        const float scale = float_at(p.scales, m->scale_bytes, b * PANEL + c);
        const int zero = m->has_zeros ? p.zeros[b * PANEL + c] : 1 << (width - 1);
        for (const int64_t end = min64(k + m->block, m->inputs); k < end; k++) {
            const int64_t byte = k * width / 8;
            const int codes =
                (uint8_t)p.values[(byte & -unit) * PANEL + c * unit + (byte & (unit - 1))] ^ sign_bits(m);
            to[k] = scale * (float)((codes >> k * width % 8 & ((1 << width) - 1)) - zero);
        }
    }
}
