// What the kernels of recurrent ops share. `states` has one state for each slot, end to end.

// Some rows of one sequence. They lie in `words`, so that a step can be replayed on other slots.
// Mirrors edgeattn.gpu.model.recurrent.
STRUCT(Span) {
    int first, rows;
    int source;  // the slot with the state before them, or -1 for zeros
    int target;  // for the state after them. It is the source too, if an earlier span began the sequence
};

#define READ_SPAN(span, at) \
    Span span;              \
    span.first = words[at], span.rows = words[(at) + 1], span.source = words[(at) + 2], span.target = words[(at) + 3]
