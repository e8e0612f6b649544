// The functions of edgeattn.program.ops.FUNCTIONS, numbered in its order.

#include "tanh.h"

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exp(x < -80.0f ? 80.0f : -x)); }

// The normal distribution's, within 1e-7 (Abramowitz and Stegun, 26.2.17). GLSL has no erf.
INLINE float normal_below(float x) {
    float t = 1.0f / (1.0f + 0.2316419f * fmax(x, -x));
    float sum = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    float tail = 0.3989422804f * exp(-0.5f * x * x) * t * sum;
    return x < 0.0f ? tail : 1.0f - tail;
}

INLINE float activated(int function, float x) {
    switch (function) {
    case 1: return x < 0.0f ? 0.0f : x;
    case 2: return sigmoid(x);
    case 3: return exact_tanh(x);
    case 4: return x * sigmoid(x);
    case 5: return x * normal_below(x);
    case 6: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    }
    return x;
}
