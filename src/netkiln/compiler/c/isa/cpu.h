/* Whether this CPU has the instructions that the file is being compiled for. Where there is no way to ask, it is
 * taken on trust. The answers come from what the system read at start-up, so asking costs nothing. */
#ifndef NK_CPU_H
#define NK_CPU_H

#if defined(__linux__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__arm__) && defined(__ARM_NEON)))
#include <sys/auxv.h>
/* ASIMDHP and ASIMDDP; or NEON and VFPv4 */
#define NK_NEEDED_HWCAP (sizeof(void *) == 8 ? 1ul << 10 | 1ul << 20 : 1ul << 12 | 1ul << 16)
#endif

#if defined(__GNUC__) && defined(__AVX2__) && !defined(_MSC_VER)
#include <cpuid.h>

#ifdef __AVX512BW__
#define NK_WIDE 1
#else
#define NK_WIDE 0
#endif

/* Slow in a virtual machine, so it is asked only where the compiler's own library, as Zig's, has no answer. */
static int nk_ask_cpu(void) {
    unsigned a, b, c, d, saved, needed = NK_WIDE ? 1u << 5 | 1u << 30 | 1u << 31 : 1u << 5; /* AVX2, AVX-512 BW, VL */
    if (!__get_cpuid(1, &a, &b, &c, &d) || (~c & (1u << 12 | 1u << 27 | 1u << 29))) return 0; /* FMA, OSXSAVE, F16C */
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if ((~saved & (NK_WIDE ? 0xe6u : 0x06u)) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || (~b & needed)) return 0;
#if defined(__AVX512BF16__)
    return c >> 11 & 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
#elif defined(__AVX512VNNI__)
    return c >> 11 & 1;
#elif defined(__AVXVNNI__)
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#else
    return 1;
#endif
}

static int nk_cpu_is_supported(void) {
    int known = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    known = known && (!NK_WIDE || (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")));
#if defined(__AVX512BF16__)
    known = known && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16");
#elif defined(__AVX512VNNI__)
    known = known && __builtin_cpu_supports("avx512vnni");
#elif defined(__AVXVNNI__) && (__GNUC__ >= 11 || __clang_major__ >= 19)
    known = known && __builtin_cpu_supports("avxvnni");
#elif defined(__AVXVNNI__)
    known = 0;
#endif
    return known || nk_ask_cpu();
}
#elif defined(NK_NEEDED_HWCAP)
static int nk_cpu_is_supported(void) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    if (!(getauxval(AT_HWCAP2) & 1ul << 13 /* I8MM */)) return 0;
#endif
    return (getauxval(AT_HWCAP) & NK_NEEDED_HWCAP) == NK_NEEDED_HWCAP;
}
#else
static int nk_cpu_is_supported(void) { return 1; }
#endif

#endif
