// Vectors as wide as the processor's, in the vector extension of GCC and Clang. All other files are written in
// terms of these, and only those in sets/ name an instruction.
#pragma once

#include <string.h>

#include "kernels.h"

#if defined(_WIN32) && !defined(__clang__)
#error "On Windows the kernels need Clang: GCC does not align AVX vectors on the stack there."
#endif

#define INLINE static inline __attribute__((always_inline))
// For a loop whose count is a constant once it is inlined. Its arrays can then stay in registers.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
// A word is 32 bits: one fp32 value, two bf16 or int16 values, or four int8 values.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#define VECTOR_BYTES (4 * LANES)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE Index divide_up(Index number, Index step) {
    return (number + step - 1) / step;
}

INLINE Index round_up(Index number, Index step) {
    return divide_up(number, step) * step;
}

INLINE Floats all(float value) {
    return value - (Floats){0};
}

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

// `condition` is the result of comparing two vectors.
INLINE Floats where(Ints condition, Floats if_true, Floats if_false) {
    return (Floats)((condition & (Ints)if_true) | (~condition & (Ints)if_false));
}

INLINE Floats magnitude(Floats values) {
    return (Floats)((Words)values & 0x7fffffff);
}

INLINE Floats load(const void *from) {
    Floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(void *to, Floats values) {
    memcpy(to, &values, sizeof values);
}

// The bf16 values nearest to these, each in the upper half of its word. Ties go to the even one.
INLINE Words round_bits_to_bf16(Floats values) {
    Words bits = (Words)values;
    Words rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (rounded | (Words)(values != values)) & 0xffff0000;  // a NaN must not be rounded into a number
}

// The products of two pairs of bf16 values, for a processor that has no instruction for them.
INLINE Floats add_bf16_products_in_fp32(Floats sums, Words left, Words right) {
    sums += (Floats)(left & 0xffff0000) * (Floats)(right & 0xffff0000);
    return sums + (Floats)(left << 16) * (Floats)(right << 16);
}

// Each of these files defines the same short functions. portable.h says what they do.
#if defined(__AVX512F__)
#include "sets/avx512.h"
#elif defined(__AVX2__)
#include "sets/avx2.h"
#else
#include "sets/portable.h"
#endif

// Each lane gets the value of the one whose number differs from its own by this bit.
INLINE Floats swap_lanes(Floats values, int bit) {
#ifdef __clang__
    return __builtin_shufflevector(values, lane_numbers() ^ bit);
#else
    return __builtin_shuffle(values, lane_numbers() ^ bit);
#endif
}

typedef enum { SUM, LARGEST } Reduction;

// In every lane, the sum or the largest of them all.
INLINE Floats reduce(Reduction reduction, Floats values) {
    UNROLL
    for (int bit = LANES / 2; bit > 0; bit /= 2)
        values = reduction == SUM ? values + swap_lanes(values, bit) : larger(values, swap_lanes(values, bit));
    return values;
}

INLINE float sum_of_lanes(Floats values) {
    return reduce(SUM, values)[0];
}

INLINE float largest_lane(Floats values) {
    return reduce(LARGEST, values)[0];
}

// Lane n of the result is the sum, or the largest, of vector n. That takes a quarter of the work of each by itself.
INLINE Floats reduce_each(Reduction reduction, Floats vectors[LANES]) {
    UNROLL
    for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLL
        for (int vector = 0; vector < half; vector++) {
            Floats first = (Floats)zip_first_halves((Words)vectors[vector], (Words)vectors[vector + half]);
            Floats second = (Floats)zip_second_halves((Words)vectors[vector], (Words)vectors[vector + half]);
            vectors[vector] = reduction == SUM ? first + second : larger(first, second);
        }
    }
    return vectors[0];
}

// Each round of zipping moves one bit of a word's row number into its column number.
INLINE void transpose(Words square[LANES]) {
    UNROLL
    for (int lanes = LANES; lanes > 1; lanes /= 2) {
        Words zipped[LANES];
        UNROLL
        for (int row = 0; row < LANES / 2; row++) {
            zipped[2 * row] = zip_first_halves(square[row], square[row + LANES / 2]);
            zipped[2 * row + 1] = zip_second_halves(square[row], square[row + LANES / 2]);
        }
        UNROLL
        for (int row = 0; row < LANES; row++)
            square[row] = zipped[row];
    }
}

// Adding this to a float under 2^22 rounds it, and leaves the whole number in the lowest bits.
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f

// 2 to the power of x, for x up to 127, within 3e-7 of itself. It is 0 for x under -127, and keeps a NaN.
INLINE Floats power_of_2(Floats x) {
    x = larger(all(-127), x);
    Floats rounded = x + (ROUNDER + 127);
    Floats fraction = x - (rounded - (ROUNDER + 127));
    // A minimax polynomial for fractions from -0.5 to 0.5.
    Floats power = all(1.32646759e-3f);
    power = power * fraction + 9.67151662e-3f;
    power = power * fraction + 5.55073401e-2f;
    power = power * fraction + 2.40222420e-1f;
    power = power * fraction + 6.93146977e-1f;
    power = power * fraction + 1;
    return power * (Floats)((Words)rounded << 23);
}
