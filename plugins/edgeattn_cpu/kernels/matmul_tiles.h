// The matmul, written once and compiled once per instruction set.
#include "matmul.h"
#include "matmul_pack.h"

static void prepare(const cpu_matrix *m, const float *x, int64_t row, char *prepared) {
    float *to = (float *)(prepared + row * prepared_bytes(m, 2) / 2);
    memcpy(to, x, (size_t)m->inputs * sizeof(float));
    for (int64_t first = 0; m->int8_activations && first < m->inputs; first += group_size(m)) {
        const int64_t end = min64(first + group_size(m), m->inputs);
        float largest = 0;
        for (int64_t k = first; k < end; k++) largest = fmaxf(largest, fabsf(x[k]));
        for (int64_t k = first; largest && k < end; k++)
            to[k] = rintf(x[k] * (127 / largest)) * (largest / 127);
    }
}

static void multiply(const cpu_matrix *m, const char *prepared, span rows, span outputs, float *out,
                     int64_t stride) {
    float *weights = __builtin_alloca((size_t)m->inputs * sizeof(float));
    for (int64_t output = outputs.first; output < padded(outputs.end); output++) {
        dequantize(m, output, weights);
        for (int64_t row = rows.first; row < rows.end; row++) {
            const float *x = (const float *)(prepared + row * prepared_bytes(m, 2) / 2);
            float sum = 0;
            for (int64_t k = 0; k < m->inputs; k++) sum += x[k] * weights[k];
            out[(row - rows.first) * stride + output - outputs.first] = sum;
        }
    }
}

static const struct matmul_kernels matmul = {fit_float16, pack, dequantize, prepare, multiply};
