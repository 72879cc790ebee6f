// Which instruction sets this processor and its operating system allow. Ask the portable build, which runs
// anywhere.
#include <string.h>

#include "kernels.h"

static bool is(const char *name, const char *other) {
    return strcmp(name, other) == 0;
}

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the tiles only once it has asked.
static bool may_use_tiles(void) {
    enum { ARCH_REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
static bool may_use_tiles(void) {
    return false;
}
#endif

static bool has_amx(void) {
    enum { BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & BF16_TILE_AND_INT8) == BF16_TILE_AND_INT8;
}

bool can_run(const char *name) {
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
    if (is(name, "amx"))
        return bf16 && has_amx() && may_use_tiles();
    return is(name, "portable") || (is(name, "avx2") && avx2) || (is(name, "avx512") && avx512) ||
           (is(name, "avx512_vnni") && vnni) || (is(name, "avx512_bf16") && bf16);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool can_run(const char *name) {
    return is(name, "portable") || (is(name, "neon_dot") && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP));
}
#elif defined(__aarch64__) && defined(__APPLE__)
bool can_run(const char *name) {
    return is(name, "portable") || is(name, "neon_dot");  // every ARM Mac has the dot products
}
#else
bool can_run(const char *name) {
    return is(name, "portable");
}
#endif
