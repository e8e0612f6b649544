// Which instruction sets this processor runs. This file is compiled for the baseline.
#include "cpu.h"

extern const cpu_isa cpu_portable, cpu_avx2, cpu_avx512_vnni, cpu_neon, cpu_neon_dotprod, cpu_neon_i8mm;

typedef struct {
    const cpu_isa *isa;
    bool runs;
} candidate;

#if defined __x86_64__
#include <cpuid.h>

static bool has(unsigned word, unsigned wanted) { return (word & wanted) == wanted; }

// The registers that the system saves across a context switch.
static unsigned saved_state(void) {
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static int list_tuned(candidate *list) {
    unsigned a, b = 0, c = 0, d, basic = 0;
    __get_cpuid(1, &a, &b, &basic, &d);
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) b = c = 0;
    const unsigned state = has(basic, bit_OSXSAVE) ? saved_state() : 0;
    const bool avx2 = has(state, 0x6) && has(basic, bit_FMA | bit_F16C) && has(b, bit_AVX2);
    bool vnni = has(state, 0xe6) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                has(c, bit_AVX512VNNI);
#ifdef EDGEATTN_EMULATE_AVX512
    vnni = true;
#endif
    list[0] = (candidate){&cpu_avx512_vnni, avx2 && vnni};
    list[1] = (candidate){&cpu_avx2, avx2};
    return 2;
}

#elif defined __aarch64__
#if defined __linux__
#include <sys/auxv.h>
static bool has_dotprod(void) { return getauxval(AT_HWCAP) & 1 << 20; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & 1 << 13; }
#elif defined __APPLE__
#include <sys/sysctl.h>
static bool has(const char *name) {
    int value = 0;
    return !sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) && value;
}
static bool has_dotprod(void) { return has("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm(void) { return has("hw.optional.arm.FEAT_I8MM"); }
#else
static bool has_dotprod(void) { return false; }
static bool has_i8mm(void) { return false; }
#endif

static int list_tuned(candidate *list) {
    list[0] = (candidate){&cpu_neon_i8mm, has_i8mm()};
    list[1] = (candidate){&cpu_neon_dotprod, has_dotprod()};
    list[2] = (candidate){&cpu_neon, true};
    return 3;
}

#else
static int list_tuned(candidate *list) { return (void)list, 0; }
#endif

// The sets that run here, fastest first, and NULL after the last.
EA_EXPORT const cpu_isa *cpu_isa_at(int index) {
    candidate list[4];
    int count = list_tuned(list);
    list[count++] = (candidate){&cpu_portable, true};
    for (int i = 0; i < count; i++)
        if (list[i].runs && index-- == 0) return list[i].isa;
    return NULL;
}
