// Dropout that needs no stored mask: whether a value is dropped is a hash of the seed, its row and its column.
// `HashedDropout.factors` in dropout.py is the same in NumPy.
#pragma once

#include "vector.h"

typedef struct {
    uint64_t seed;
    int32_t threshold;  // a value is dropped if 31 bits of its hash are under this
    float scale;
} Dropout;

INLINE Dropout dropout_of(double rate, int64_t seed) {
    return (Dropout){seed, (int32_t)(rate * 0x1p31), (float)(1 / (1 - rate))};
}

// SplitMix64 (Steele et al., 2014).
INLINE uint32_t key_of_row(Dropout dropout, Index row) {
    uint64_t bits = dropout.seed + (uint64_t)row * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits >> 32;
}

// What to multiply the values by, from `column` on: 0 or the scale. The constants are MurmurHash3's.
INLINE Floats dropout_factors(Dropout dropout, uint32_t row_key, Index column) {
    Words bits = (Words)lane_numbers() * 0x9e3779b9 + ((uint32_t)column * 0x9e3779b9 + row_key);
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return where((Ints)(bits >> 1) >= dropout.threshold, all(dropout.scale), all(0));
}
