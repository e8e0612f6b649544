// Packed weights into vectors that can be multiplied: in registers for one row, or in a buffer for more.
//
// Inputs are counted in words of activations: a word is one float, or four int8.

enum {
    SHARED_PANELS = (SHARED_VECTORS + PANEL_VECTORS - 1) / PANEL_VECTORS,
    CACHE_LINE = 64,
};

// What is known when compiling.
typedef struct {
    int bits;
    bool int8;  // activations
    bool usual; // groups of 32 and no zeros. Where weights are read packed, also a float16 scale a group
} format;

// Some groups of inputs, for a few adjacent panels. Past the last panel that is wanted, that one stands in.
typedef struct {
    packed_panel panels[ROW_VECTORS];
    int64_t columns[ROW_VECTORS]; // each panel's place in a row of `out`
    span groups;
    int64_t ahead; // groups by which prefetching leads. They go on into the stream's next panel
    int64_t group_bytes, pair_stride, out_stride;
    int group_size, scale_bytes;
    int block_shift; // turns a group into its block
    bool has_zeros;
} chunk;

INLINE int words_for(bool int8, int inputs) { return int8 ? inputs / 4 : inputs; }
INLINE int size_of_group(format f, const chunk *c) { return f.usual ? GROUP : c->group_size; }
INLINE int inputs_a_step(format f) { return !f.int8 ? 8 : f.usual ? GROUP : GROUP / 2; } // that is unrolled
INLINE int bytes_of_inputs(format f, int count) { return count * (PANEL * f.bits / 8); }

// ---- Vector `j` of a chunk's outputs, for a word that is counted from byte `at` of each panel.

// Where a unit has 8 bytes, two words go together: the first gets half of the outputs, the second the rest.
INLINE int words_together(format f) { return f.int8 ? UNIT / 4 : 1; }
INLINE int bit_of_word(format f, int word) { return (word & -words_together(f)) * (f.int8 ? 4 : 1) * f.bits; }
INLINE bool starts_unit(format f, int word) {
    return bit_of_word(f, word) % (8 * unit_bytes(f.bits, f.int8)) == 0;
}

// The register with a word's weights. `earlier` is that of the word `words_together` before it. Codes that
// meet floats are taken from the low 16 bits of each lane.
INLINE floats read_packed(format f, const chunk *c, int64_t at, int j, int word, floats earlier) {
    const int unit = unit_bytes(f.bits, f.int8), bit = bit_of_word(f, word);
    if (!starts_unit(f, word)) return !f.int8 && bit % 32 == 16 ? (floats)((bits)earlier >> 16) : earlier;
    const char *from =
        c->panels[j / PANEL_VECTORS].values + at + (bit / 8 * PANEL + j % PANEL_VECTORS * LANES * unit);
    if (f.bits == 16) return load_halves(from);
    return load_bytes(from + word % words_together(f) * sizeof(floats));
}

typedef struct {
    floats now[ROW_VECTORS], before[ROW_VECTORS];
} packed_vectors;

// Moves on to the next word.
INLINE void read_word(format f, const chunk *c, int64_t at, int vectors, int word, packed_vectors *packed) {
    UNROLLED_FOR (int j = 0; j < vectors; j++) {
        const floats last = packed->now[j], earlier = words_together(f) == 2 ? packed->before[j] : last;
        packed->before[j] = last, packed->now[j] = read_packed(f, c, at, j, word, earlier);
    }
}

// For int8, a byte a code: a 4-bit unit gives its low halves, then its high. For floats, a code times its
// place value, which matmul_prepare.h has taken out of the activation.
INLINE floats unpacked(format f, floats packed, int word) {
    typedef uint8_t octets __attribute__((vector_size(4 * LANES)));
    if (f.bits > 8 || (f.int8 && f.bits == 8)) return packed;
    if (!f.int8) return to_floats((ints)packed & ((1 << f.bits) - 1) << place_of_code(f.bits, word));
    const octets codes = (octets)packed;
    if (is_signed(4, true)) return (floats)(starts_unit(f, word) ? codes << 4 : codes & 0xf0);
    return (floats)(starts_unit(f, word) ? codes & 15 : codes >> 4);
}

INLINE int64_t place_of_block(format f, const chunk *c, int64_t group) {
    return (f.usual ? group : group >> c->block_shift) * PANEL;
}

INLINE floats read_scales(format f, const chunk *c, int64_t group, int j) {
    const int size = f.usual ? 2 : c->scale_bytes;
    const char *scales = c->panels[j / PANEL_VECTORS].scales + place_of_block(f, c, group) * size;
    const int lane = j % PANEL_VECTORS * LANES;
    return size == 2 ? load_halves(scales + 2 * lane) : load_bytes(scales + 4 * lane);
}

// How far the zeros are from the usual one.
INLINE floats read_zeros(format f, const chunk *c, int64_t group, int j) {
    if (f.usual || !c->has_zeros) return (floats){0};
    const uint8_t *zeros =
        c->panels[j / PANEL_VECTORS].zeros + place_of_block(f, c, group) + j % PANEL_VECTORS * LANES;
    return to_floats(load_octets(zeros) - (1 << (f.bits - 1)));
}

// ---- Prefetching: while a panel is read, a later place in its stream.

INLINE void prefetch_line(const chunk *c, int panels, int64_t at) {
    UNROLLED_FOR (int p = 0; p < panels; p++) prefetch(c->panels[p].values + at, c->ahead * c->group_bytes);
}

// Some of each group's cache lines.
typedef struct {
    int64_t at, lines; // `at` counts a panel's bytes
} line_share;

// Those of one group, and then it moves on to the next.
INLINE void prefetch_share(const chunk *c, line_share *share) {
    if (__builtin_expect(!share->lines, 1)) return; // as for most tiles of many rows
    ROLLED_FOR (int64_t line = 0; line < share->lines; line++)
        prefetch_line(c, SHARED_PANELS, share->at + line * CACHE_LINE);
    share->at += c->group_bytes;
}

INLINE void prefetch_scales(format f, const chunk *c, int64_t group, int panels) {
    if (f.bits > 8) return;
    const int64_t next = place_of_block(f, c, group + c->ahead);
    UNROLLED_FOR (int p = 0; p < panels; p++) {
        prefetch(c->panels[p].scales, next * (f.usual ? 2 : c->scale_bytes));
        if (!f.usual && c->has_zeros) prefetch(c->panels[p].zeros, next);
    }
}

// ---- The buffer: for each group, its scales, its zeros, then its weights for each word.

typedef floats buffer_slot[SHARED_VECTORS];
enum { SCALES_SLOT, ZEROS_SLOT, WEIGHTS_SLOT };

// A tile's vectors, from vector `first` on.
INLINE void unpack_chunk(format f, const chunk *shared, int first, line_share share, buffer_slot *to) {
    chunk c = *shared; // which no store below can change
    if (SHARED_VECTORS * LANES < PANEL) {
        c.panels[0].values += first * LANES * unit_bytes(f.bits, f.int8);
        c.panels[0].scales += first * LANES * c.scale_bytes, c.panels[0].zeros += first * LANES * c.has_zeros;
    }
    int64_t at = c.groups.first * c.group_bytes;
    for (int64_t group = c.groups.first; group < c.groups.end; group++) {
        prefetch_share(shared, &share);
        prefetch_scales(f, &c, group, SHARED_PANELS);
        UNROLLED_FOR (int j = 0; j < SHARED_VECTORS; j++) {
            if (f.bits <= 8) to[SCALES_SLOT][j] = read_scales(f, &c, group, j);
            if (!f.usual) to[ZEROS_SLOT][j] = read_zeros(f, &c, group, j);
        }
        to += WEIGHTS_SLOT;
        const int inputs = inputs_a_step(f), words = words_for(f.int8, inputs), size = size_of_group(f, &c);
        ROLLED_FOR (int done = 0; done < size;
                    done += inputs, to += words, at += bytes_of_inputs(f, inputs)) {
            packed_vectors packed = {0};
            UNROLLED_FOR (int word = 0; word < words; word++) {
                read_word(f, &c, at, SHARED_VECTORS, word, &packed);
                UNROLLED_FOR (int j = 0; j < SHARED_VECTORS; j++)
                    to[word][j] = unpacked(f, packed.now[j], word);
            }
        }
    }
}
