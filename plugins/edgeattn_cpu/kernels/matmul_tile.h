// A tile of rows by vectors of outputs, kept in registers while it goes through a chunk of inputs.
//
// The primitives that multiply are volatile assembly, which no compiler moves. So the order here is the order
// that runs, and each load is written once, where it belongs.

typedef struct {
    const char *x;       // the first pair of rows, at the chunk's first group
    int64_t row;         // the tile's first
    float *out;          // that row's totals
    buffer_slot *buffer; // for more than one row
    line_share share;    // for more than one row: what it prefetches
} tile_place;

// Where a tile's next operands lie.
typedef struct {
    const char *rows[TILE_ROWS];
    int64_t packed;      // for one row: bytes into each panel
    buffer_slot *buffer; // for more
} tile_cursor;

typedef floats tile_floats[TILE_ROWS][ROW_VECTORS];
typedef pair_sums tile_ints[TILE_ROWS / 2][ROW_VECTORS];

INLINE int vectors_beside(int rows) { return rows == 1 ? ROW_VECTORS : SHARED_VECTORS; }

// After a loop of one turn, Clang would leave the arrays in memory.
#define EACH_ROW                                                                                             \
    UNROLLED_FOR (int i = 0; i < rows + (rows == 1); i++)                                                    \
        if (i < rows)
#define EACH_VECTOR UNROLLED_FOR (int j = 0; j < vectors_beside(rows); j++)

// Has a row of vectors computed, and in registers, at this point.
INLINE void pin(int rows, floats v[ROW_VECTORS]) {
#ifdef VECTOR_REGISTER
#define PINNED(j) "+" VECTOR_REGISTER(v[j])
    if (vectors_beside(rows) == 2)
        __asm__ volatile("" : PINNED(0), PINNED(1));
    else
        __asm__ volatile("" : PINNED(0), PINNED(1), PINNED(2), PINNED(3));
#endif
    (void)rows, (void)v;
}

// Word `word` of a row, as the primitives take it: in every lane, or among its neighbours in the pair.
INLINE ints read_activations(const char *const rows[], int row, int word) {
    return PAIRED_ROWS ? (ints)load_bytes(rows[row & -2] + place_of_word(word & -2))
                       : splat_word(rows[row] + place_of_word(word));
}

INLINE floats read_term(const char *row, int term) { return (floats)splat_word(row + place_of_word(term)); }

// ---- A group's sums: in `whole` for int8, otherwise in `sums`.

INLINE void add_word(format f, tile_ints whole, tile_floats sums, int i, int j, ints weights, ints x,
                     int word) {
    if (f.int8)
        add_products(f.bits, &whole[i / 2][j], i % 2, weights, x, word);
    else
        add_float_products(&sums[i][j], i % 2, (floats)weights, x, word);
}

INLINE void sum_one_row(format f, const chunk *c, const tile_cursor *t, int words, tile_ints whole,
                        tile_floats sums) {
    const int rows = 1;
    ints x = {0};
    packed_vectors packed = {0};
    floats weights[ROW_VECTORS];
    UNROLLED_FOR (int word = 0; word < words; word++) {
        if (!PAIRED_ROWS || word % 2 == 0) x = read_activations(t->rows, 0, word);
        read_word(f, c, t->packed, ROW_VECTORS, word, &packed);
        if (PAIRED_ROWS) pin(rows, packed.now);
        EACH_VECTOR weights[j] = unpacked(f, packed.now[j], word);
        if (PAIRED_ROWS) pin(rows, weights);
        EACH_VECTOR add_word(f, whole, sums, 0, j, (ints)weights[j], x, word);
    }
}

// Each row's activations are loaded, used and dropped, which takes the fewest registers.
INLINE void sum_rows(format f, int rows, const tile_cursor *t, int words, tile_ints whole, tile_floats sums) {
    UNROLLED_FOR (int word = 0; word < words; word++) {
        floats weights[ROW_VECTORS];
        EACH_VECTOR weights[j] = t->buffer[word][j];
        pin(rows, weights);
        EACH_ROW {
            const ints x = read_activations(t->rows, i, word);
            EACH_VECTOR add_word(f, whole, sums, i, j, (ints)weights[j], x, word);
        }
    }
}

// Every operand is loaded a word before its use, so that a core that runs in order need not wait for it.
INLINE void sum_paired_rows(format f, int rows, const tile_cursor *t, int words, tile_ints whole,
                            tile_floats sums) {
    ints x[TILE_ROWS / 2], weights[SHARED_VECTORS], next[SHARED_VECTORS];
    EACH_VECTOR next[j] = (ints)t->buffer[0][j];
    EACH_ROW if (i % 2) x[i / 2] = read_activations(t->rows, i, 0);
    UNROLLED_FOR (int word = 0; word < words; word++) {
        const bool more = word + 1 < words;
        EACH_VECTOR weights[j] = next[j];
        EACH_VECTOR if (more) next[j] = (ints)t->buffer[word + 1][j];
        EACH_ROW {
            EACH_VECTOR add_word(f, whole, sums, i, j, weights[j], x[i / 2], word);
            if (more && word % 2 && i % 2) x[i / 2] = read_activations(t->rows, i, word + 1);
        }
    }
}

// In unrolled steps. One row prefetches as it reads.
INLINE void sum_group(format f, int rows, const chunk *c, tile_cursor *t, tile_ints whole, tile_floats sums) {
    const int inputs = inputs_a_step(f), words = words_for(f.int8, inputs);
    const int size = size_of_group(f, c), lines = bytes_of_inputs(f, inputs) / CACHE_LINE;
    int done = 0;
    do {
        if (rows == 1) {
            UNROLLED_FOR (int line = 0; line < lines; line++)
                prefetch_line(c, ROW_PANELS, t->packed + line * CACHE_LINE);
            sum_one_row(f, c, t, words, whole, sums);
            t->packed += bytes_of_inputs(f, inputs);
        } else {
            PAIRED_ROWS ? sum_paired_rows(f, rows, t, words, whole, sums)
                        : sum_rows(f, rows, t, words, whole, sums);
            t->buffer += words;
        }
        EACH_ROW t->rows[i] += place_of_word(words);
    } while ((done += inputs) < size);
}

INLINE void start_sums(format f, int rows, const char *const terms[], tile_ints whole, tile_floats sums) {
    EACH_ROW {
        const floats start = read_term(terms[i], START);
        EACH_VECTOR
        if (f.int8)
            start_sum(f.bits, &whole[i / 2][j], i % 2, (ints)start);
        else
            sums[i][j] = start;
    }
}

// ---- From sums to totals. Each pass works in place, so that it needs few registers beside the tile.

INLINE void finish_sums(format f, int rows, const char *const terms[], tile_ints whole, tile_floats sums) {
    EACH_ROW {
        const floats start = read_term(terms[i], START);
        EACH_VECTOR sums[i][j] =
            (floats)finish_sum(f.bits, &whole[i / 2][j], i % 2, (ints)start) - (FOLDS_BIAS ? 0 : ROUNDER);
        pin(rows, sums[i]);
    }
}

INLINE void take_out_zeros(int rows, const char *const terms[], const floats zeros[], tile_floats sums) {
    EACH_ROW {
        const floats minus_sum = read_term(terms[i], MINUS_SUM);
        EACH_VECTOR sums[i][j] = multiply_add(zeros[j], minus_sum, sums[i][j]);
        pin(rows, sums[i]);
    }
}

INLINE void apply_row_scales(int rows, const char *const terms[], tile_floats sums) {
    EACH_ROW {
        const floats scale = read_term(terms[i], SCALE), bias = read_term(terms[i], BIAS);
        EACH_VECTOR sums[i][j] = multiply_add(sums[i][j], scale, bias);
        pin(rows, sums[i]);
    }
}

INLINE float *totals_at(const chunk *c, float *out, int i, int j) {
    const int64_t column = j < PANEL_VECTORS ? 0 : c->columns[j / PANEL_VECTORS];
    return out + i * c->out_stride + column + j % PANEL_VECTORS * LANES;
}

// Otherwise each group loads and stores them.
INLINE bool totals_in_registers(format f, int rows) {
    return f.bits > 8 || (ROOM_FOR_TOTALS && (f.int8 || rows == 1));
}

// Without FOLDS_BIAS the rows' scales are still due, and come last.
INLINE void add_to_totals(format f, int rows, const chunk *c, const char *const terms[],
                          const floats scales[], tile_floats sums, tile_floats totals, float *out) {
    const bool row_scales_due = f.int8 && !FOLDS_BIAS;
    ints row_scales[TILE_ROWS];
    if (row_scales_due) EACH_ROW {
            row_scales[i] = PAIRED_ROWS && i % 2 ? row_scales[i - 1] : read_activations(terms, i, SCALE);
            EACH_VECTOR sums[i][j] *= scales[j];
            pin(rows, sums[i]);
        }
    EACH_ROW {
        if (!totals_in_registers(f, rows)) EACH_VECTOR totals[i][j] = load(totals_at(c, out, i, j));
        EACH_VECTOR
        if (row_scales_due)
            add_float_products(&totals[i][j], i % 2, sums[i][j], row_scales[i], SCALE);
        else
            totals[i][j] = multiply_add(sums[i][j], scales[j], totals[i][j]);
        if (!totals_in_registers(f, rows)) EACH_VECTOR store(totals_at(c, out, i, j), totals[i][j]);
    }
}

// Adds a chunk's share to a tile of `out`.
INLINE void multiply_tile(format f, int rows, const chunk *shared, tile_place at) {
    const chunk copy = *shared, *c = &copy; // which no store below can change
    tile_cursor t = {.packed = c->groups.first * c->group_bytes, .buffer = at.buffer};
    EACH_ROW t.rows[i] =
        rows % 2 == 0 && i % 2 ? t.rows[i - 1] + 8 : prepared_row(at.x, c->pair_stride, at.row + i);

    tile_ints whole;
    tile_floats sums, totals;
    if (totals_in_registers(f, rows)) EACH_ROW EACH_VECTOR totals[i][j] = load(totals_at(c, at.out, i, j));

    int64_t group = c->groups.first;
    do {
        if (rows == 1) prefetch_scales(f, c, group, ROW_PANELS);
        if (rows > 1) prefetch_share(shared, &at.share);
        const char *terms[TILE_ROWS];
        buffer_slot *const slots = t.buffer;
        EACH_ROW terms[i] = t.rows[i], t.rows[i] += place_of_word(TERMS);
        if (rows > 1) t.buffer += WEIGHTS_SLOT;
        if (f.bits > 8) {
            sum_group(f, rows, c, &t, whole, totals);
            continue;
        }
        start_sums(f, rows, terms, whole, sums);
        sum_group(f, rows, c, &t, whole, sums);

        floats zeros[ROW_VECTORS], scales[ROW_VECTORS];
        if (f.int8) finish_sums(f, rows, terms, whole, sums);
        if (!f.usual) {
            EACH_VECTOR zeros[j] = rows == 1 ? read_zeros(f, c, group, j) : slots[ZEROS_SLOT][j];
            take_out_zeros(rows, terms, zeros, sums);
        }
        if (f.int8 && FOLDS_BIAS) apply_row_scales(rows, terms, sums);
        EACH_VECTOR scales[j] = rows == 1 ? read_scales(f, c, group, j) : slots[SCALES_SLOT][j];
        pin(rows, scales);
        add_to_totals(f, rows, c, terms, scales, sums, totals, at.out);
    } while (++group < c->groups.end);
    __asm__("" : "+r"(at.out)); // or GCC keeps every total's address all through the loop
    if (totals_in_registers(f, rows)) EACH_ROW EACH_VECTOR store(totals_at(c, at.out, i, j), totals[i][j]);
}

#undef EACH_ROW
#undef EACH_VECTOR
