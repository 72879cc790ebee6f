// The functions of portable.h for AVX-512, with VNNI and bf16 where the build has them.
#pragma once

#include <immintrin.h>

#define ROWS_IN_REGISTERS 8
#define VECTORS_IN_REGISTERS 2

INLINE Floats larger(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return _mm512_min_ps(a, b);
}

INLINE Floats square_root(Floats values) {
    return _mm512_sqrt_ps(values);
}

INLINE Words zip_first_halves(Words a, Words b) {
    Words sources = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)sources, (__m512i)b);
}

INLINE Words zip_second_halves(Words a, Words b) {
    Words sources = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)sources, (__m512i)b);
}

INLINE Words load_first_bytes(const void *from, Index count) {
    return (Words)_mm512_maskz_loadu_epi8((1ull << count) - 1, from);
}

INLINE void store_first_bytes(void *to, Words words, Index count) {
    _mm512_mask_storeu_epi8(to, (1ull << count) - 1, (__m512i)words);
}

INLINE Floats load_bf16(const void *from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

#ifdef __AVX512BF16__
INLINE void store_bf16(void *to, Floats values) {
    _mm256_storeu_si256(to, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE Words join_as_bf16(Floats first, Floats second) {
    return (Words)_mm512_cvtne2ps_pbh(second, first);
}

// In assembly, because GCC copies the sums to another register around the intrinsic.
INLINE Floats add_bf16_products(Floats sums, Words left, Words right) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
}
#else
INLINE __m256i to_bf16(Floats values) {
    return _mm512_cvtepi32_epi16((__m512i)(round_bits_to_bf16(values) >> 16));
}

INLINE void store_bf16(void *to, Floats values) {
    _mm256_storeu_si256(to, to_bf16(values));
}

INLINE Words join_as_bf16(Floats first, Floats second) {
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(to_bf16(first)), to_bf16(second), 1);
}

INLINE Floats add_bf16_products(Floats sums, Words left, Words right) {
    return add_bf16_products_in_fp32(sums, left, right);
}
#endif

#define HAS_SIGNED_BYTES 0

#ifdef __AVX512VNNI__
#define SUMS_INT8_IN_HALVES 0

INLINE Ints add_int16_products(Ints sums, Words left, Words right) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
}

INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

INLINE Ints widen_int8_sums(Ints sums) {
    return sums;
}
#else
INLINE Ints add_int16_products(Ints sums, Words left, Words right) {
    return sums + (Ints)_mm512_madd_epi16((__m512i)left, (__m512i)right);
}

#define SUMS_INT8_IN_HALVES 1

INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    Ints pairs;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(inputs), "v"(weights));
    return sums;
}

INLINE Ints widen_int8_sums(Ints sums) {
    return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}
#endif
