// MatMulNBits' scales are float32, but those of a 16-bit checkpoint are exact in float16. Kept so, they make
// a 4-bit matrix a tenth smaller, and so a decode step nearly that much faster.
#include <stdlib.h>

#include "linear.h"
#include "native.h"

#ifdef __linux__
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

// Takes the array's pages out of resident memory, if they are those of a mapped file: whoever reads them
// later gets them back. Others would be lost, and pagemap tells which is which.
static void let_go(const void *data, size_t bytes) {
    enum { BATCH = 512, OF_A_FILE = 61 };
    const uintptr_t size = (uintptr_t)sysconf(_SC_PAGESIZE), end = ((uintptr_t)data + bytes) / size;
    const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap < 0) return;
    for (uintptr_t page = ((uintptr_t)data + size - 1) / size; page < end; page += BATCH) {
        uint64_t entries[BATCH], all = UINT64_MAX;
        const size_t count = (size_t)least((int64_t)(end - page), BATCH);
        if (pread(pagemap, entries, count * 8, (off_t)(page * 8)) != (ssize_t)(count * 8)) break;
        for (size_t i = 0; i < count; i++) all &= entries[i];
        if (all >> OF_A_FILE & 1) madvise((void *)(page * size), count * size, MADV_DONTNEED);
    }
    close(pagemap);
}
#else
static void let_go(const void *data, size_t bytes) { (void)data, (void)bytes; }
#endif

static _Atomic int64_t saved;

// By all the sessions that this process has opened.
EA_EXPORT int64_t ea_saved_bytes(void) { return saved; }

void *halve_scales(const linear_isa *isa, linear *l) {
    matrix *const matrices[] = {&l->weights, &l->gate};
    const int64_t count = l->columns * l->blocks, parts = l->gate.codes ? 2 : 1;
    uint16_t *halves = calloc((size_t)(parts * count + MAX_LANES), sizeof *halves);
    bool exact = halves;
    for (int i = 0; exact && i < parts; i++)
        exact = isa->halve((const float *)matrices[i]->scales, count, halves + i * count);
    if (!exact) return free(halves), NULL;
    for (int i = 0; i < parts; i++) {
        let_go(matrices[i]->scales, (size_t)count * sizeof(float));
        matrices[i]->scales = (const char *)(halves + i * count);
    }
    l->scale_bytes = sizeof *halves;
    saved += parts * count * (int64_t)(sizeof(float) - sizeof *halves);
    return halves;
}
