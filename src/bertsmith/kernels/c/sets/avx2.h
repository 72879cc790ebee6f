// The functions of portable.h for AVX2, with VNNI where the build has it.
#pragma once

#include <immintrin.h>

#define ROWS_IN_REGISTERS 6
#define VECTORS_IN_REGISTERS 2

INLINE Floats larger(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return _mm256_min_ps(a, b);
}

INLINE Floats square_root(Floats values) {
    return _mm256_sqrt_ps(values);
}

INLINE Words zip_first_halves(Words a, Words b) {
    return (Words){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
}

INLINE Words zip_second_halves(Words a, Words b) {
    return (Words){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
}

INLINE Words load_first_bytes(const void *from, Index count) {
    if (count % 4 == 0)
        return (Words)_mm256_maskload_epi32(from, (__m256i)(lane_numbers() < (int)count / 4));
    Words words = {0};
    memcpy(&words, from, count);
    return words;
}

INLINE void store_first_bytes(void *to, Words words, Index count) {
    memcpy(to, &words, count);
}

INLINE Floats load_bf16(const void *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE Words join_as_bf16(Floats first, Floats second) {
    __m256i low = (__m256i)(round_bits_to_bf16(first) >> 16);
    __m256i high = (__m256i)(round_bits_to_bf16(second) >> 16);
    return (Words)_mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE void store_bf16(void *to, Floats values) {
    _mm_storeu_si128(to, _mm256_castsi256_si128((__m256i)join_as_bf16(values, values)));
}

INLINE Floats add_bf16_products(Floats sums, Words left, Words right) {
    return add_bf16_products_in_fp32(sums, left, right);
}

#define HAS_SIGNED_BYTES 0

#ifdef WITH_AVX_VNNI
#define SUMS_INT8_IN_HALVES 0

// The tests define this as "", which gives the same instructions in the encoding of AVX-512.
#ifndef VNNI_ENCODING
#define VNNI_ENCODING "%{vex%} "
#endif

INLINE Ints add_int16_products(Ints sums, Words left, Words right) {
    __asm__(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    return sums;
}

INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    __asm__(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}

INLINE Ints widen_int8_sums(Ints sums) {
    return sums;
}
#else
INLINE Ints add_int16_products(Ints sums, Words left, Words right) {
    return sums + (Ints)_mm256_madd_epi16((__m256i)left, (__m256i)right);
}

#define SUMS_INT8_IN_HALVES 1

// In assembly, because the compiler would reorder a step's additions, and run out of registers.
INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    Ints pairs;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sums), "=&x"(pairs) : "x"(inputs), "x"(weights));
    return sums;
}

INLINE Ints widen_int8_sums(Ints sums) {
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
#endif
