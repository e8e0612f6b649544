// The matmul kernels, for callers outside the library. matmul.h explains each.
#include "matmul.h"

EA_EXPORT int64_t cpu_packed_bytes(const cpu_matrix *m) { return packed_bytes(m); }
EA_EXPORT int64_t cpu_prepared_bytes(const cpu_matrix *m, int64_t rows) { return prepared_bytes(m, rows); }

EA_EXPORT int64_t cpu_streams(const cpu_isa *isa) { return isa->matmul->streams; }

EA_EXPORT bool cpu_fit_float16(const cpu_isa *isa, const float *scales, int64_t count) {
    return isa->matmul->fit_float16(scales, count);
}

EA_EXPORT void cpu_pack(const cpu_isa *isa, const cpu_matrix *m, const cpu_weights *from, int64_t first,
                        int64_t end) {
    isa->matmul->pack(m, from, (span){first, end});
}

EA_EXPORT void cpu_dequantize(const cpu_isa *isa, const cpu_matrix *m, int64_t output, float *to) {
    isa->matmul->dequantize(m, output, to);
}

EA_EXPORT void cpu_prepare(const cpu_isa *isa, const cpu_matrix *m, const float *x, int64_t rows,
                           char *prepared) {
    for (int64_t row = 0; row < rows; row++) isa->matmul->prepare(m, x + row * m->inputs, row, prepared);
}

EA_EXPORT void cpu_multiply(const cpu_isa *isa, const cpu_matrix *m, const char *prepared, int64_t first_row,
                            int64_t end_row, int64_t first, int64_t end, float *out, int64_t stride) {
    isa->matmul->multiply(m, prepared, (span){first_row, end_row}, (span){first, end}, out, stride);
}
