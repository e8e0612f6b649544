// Each instruction set's file ends with this: every algorithm, compiled over its primitives.
#include "../flash.h"
#include "../matmul_multiply.h"
#include "../elementwise.h"
#include "../recurrent.h"

#define DEFINE_ISA(symbol, name)                                                                             \
    const cpu_isa symbol = {name, DEPTH, KEY_BIAS, VALUE_BIAS, &attention, &matmul, &elementwise, &recurrent}
