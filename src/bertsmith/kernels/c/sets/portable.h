// What an instruction set must supply, in code for any processor. ARM's differs only in its int8 product.
#pragma once

// A multiplication keeps this many rows of sums in registers, each this many vectors wide.
#define ROWS_IN_REGISTERS 6
#define VECTORS_IN_REGISTERS 4

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// If either is a NaN, these two give `b`.
INLINE Floats larger(Floats a, Floats b) {
    return where(a > b, a, b);
}

INLINE Floats smaller(Floats a, Floats b) {
    return where(a < b, a, b);
}

INLINE Floats square_root(Floats values) {
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = __builtin_sqrtf(values[lane]);
    return values;
}

INLINE Words zip_first_halves(Words a, Words b) {
    return (Words){a[0], b[0], a[1], b[1]};
}

INLINE Words zip_second_halves(Words a, Words b) {
    return (Words){a[2], b[2], a[3], b[3]};
}

// Reads only so many bytes, and leaves the rest of the vector zero.
INLINE Words load_first_bytes(const void *from, Index count) {
    Words words = {0};
    memcpy(&words, from, count);
    return words;
}

INLINE void store_first_bytes(void *to, Words words, Index count) {
    memcpy(to, &words, count);
}

INLINE Floats load_bf16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

INLINE void store_bf16(void *to, Floats values) {
    Halves halves = __builtin_convertvector(round_bits_to_bf16(values) >> 16, Halves);
    memcpy(to, &halves, sizeof halves);
}

// The values of both vectors as bf16, those of `first` first.
INLINE Words join_as_bf16(Floats first, Floats second) {
    Words joined;
    store_bf16(&joined, first);
    store_bf16((char *)&joined + sizeof joined / 2, second);
    return joined;
}

// In each lane, these three multiply the values of one word by those of the other, and add them all to the sum.
INLINE Floats add_bf16_products(Floats sums, Words left, Words right) {
    return add_bf16_products_in_fp32(sums, left, right);
}

INLINE Ints add_int16_products(Ints sums, Words left, Words right) {
    sums += ((Ints)left >> 16) * ((Ints)right >> 16);
    return sums + ((Ints)(left << 16) >> 16) * ((Ints)(right << 16) >> 16);
}

// Where this is 1, each half of a word keeps an int8 sum of its own, until `widen_int8_sums` adds the two.
#define SUMS_INT8_IN_HALVES 0

INLINE Ints widen_int8_sums(Ints sums) {
    return sums;
}

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>

// Whether the left operand's bytes are signed, as the right one's always are.
#define HAS_SIGNED_BYTES 1

INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}
#else
#define HAS_SIGNED_BYTES 0

INLINE Ints add_int8_products(Ints sums, Words inputs, Words weights) {
    UNROLL
    for (int bit = 0; bit < 32; bit += 8)
        sums += (Ints)(inputs >> bit & 255) * ((Ints)(weights << (24 - bit)) >> 24);
    return sums;
}
#endif
