// AMX's tile operations in plain C, as Intel's manual defines them, for testing on a processor that lacks them.
// It stops the program where the processor would fault.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The real ones are macros in this header.
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef struct {
    int rows;
    int row_bytes;
    uint8_t bytes[16][64];
} StandInTile;

static _Thread_local StandInTile stand_in_tiles[8];

static inline StandInTile *configured_tile(int number) {
    if (number > 7 || stand_in_tiles[number].rows == 0)
        abort();
    return &stand_in_tiles[number];
}

static inline void stand_in_configure(const void *configuration) {
    const uint8_t *bytes = configuration;
    if (bytes[0] != 1)
        abort();
    memset(stand_in_tiles, 0, sizeof stand_in_tiles);
    for (int tile = 0; tile < 8; tile++) {
        stand_in_tiles[tile].row_bytes = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8;
        stand_in_tiles[tile].rows = bytes[48 + tile];
    }
}

static inline void stand_in_load(int number, const void *base, int64_t stride) {
    StandInTile *tile = configured_tile(number);
    for (int row = 0; row < tile->rows; row++)
        memcpy(tile->bytes[row], (const char *)base + row * stride, tile->row_bytes);
}

static inline void stand_in_store(int number, void *base, int64_t stride) {
    StandInTile *tile = configured_tile(number);
    for (int row = 0; row < tile->rows; row++)
        memcpy((char *)base + row * stride, tile->bytes[row], tile->row_bytes);
}

static inline float stand_in_bf16(const uint8_t *bytes) {
    uint32_t bits = (uint32_t)(bytes[0] | bytes[1] << 8) << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline void stand_in_add_products(int is_bf16, uint8_t *sum, const uint8_t *left, const uint8_t *right) {
    if (is_bf16) {
        float value;
        memcpy(&value, sum, 4);
        value += stand_in_bf16(left) * stand_in_bf16(right) + stand_in_bf16(left + 2) * stand_in_bf16(right + 2);
        memcpy(sum, &value, 4);
    } else {
        uint32_t value;
        memcpy(&value, sum, 4);
        for (int byte = 0; byte < 4; byte++)
            value += left[byte] * (int8_t)right[byte];
        memcpy(sum, &value, 4);
    }
}

static inline void stand_in_multiply(int is_bf16, int sums_number, int left_number, int right_number) {
    StandInTile *sums = configured_tile(sums_number);
    StandInTile *left = configured_tile(left_number);
    StandInTile *right = configured_tile(right_number);
    if (sums->rows != left->rows || sums->row_bytes != right->row_bytes || left->row_bytes != 4 * right->rows)
        abort();
    for (int row = 0; row < sums->rows; row++)
        for (int word = 0; word < right->rows; word++)
            for (int byte = 0; byte < sums->row_bytes; byte += 4)
                stand_in_add_products(is_bf16, &sums->bytes[row][byte], &left->bytes[row][4 * word],
                                      &right->bytes[word][byte]);
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbusd
#define _tile_loadconfig stand_in_configure
#define _tile_release() memset(stand_in_tiles, 0, sizeof stand_in_tiles)
#define _tile_loadd stand_in_load
#define _tile_stream_loadd stand_in_load
#define _tile_stored stand_in_store
#define _tile_zero(number) memset(configured_tile(number)->bytes, 0, 16 * 64)
#define _tile_dpbf16ps(sums, left, right) stand_in_multiply(1, sums, left, right)
#define _tile_dpbusd(sums, left, right) stand_in_multiply(0, sums, left, right)
