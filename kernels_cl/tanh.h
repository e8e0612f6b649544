// Drivers' own tanh overflows far from 0, and near it is only as exact as 1 - exp.
INLINE float exact_tanh(float x) {
    float s = x * x;
    if (s < 0.09f) return x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
    return 1.0f - 2.0f / (exp(2.0f * (x > 15.0f ? 15.0f : x)) + 1.0f);
}
