// sampling.c again, with twice the lanes. It is a third of what a token costs outside the model.
#define LANES 8
#define ea_sample ea_sample_avx2
#include "sampling.c"
