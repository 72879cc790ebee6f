// The end of block.c for AMX. A tile is 16 rows of 64 bytes. Tiles 0 to 3 are the quarters of the sums, 4 and 5 the
// halves of a left step, and 6 and 7 those of a right step.
#pragma once

enum { HALF = BLOCK / 2, LEFT_STRIDE = 4 * STEP, RIGHT_STRIDE = 4 * BLOCK };

static const _Alignas(CACHE_LINE) struct {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILES = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {16, 16, 16, 16, 16, 16, 16, 16},
};

// PyTorch gives the same threads other tiles between our calls.
void start_multiplying(void) {
    _tile_loadconfig(&TILES);
}

void stop_multiplying(void) {
    _tile_release();
}

// GCC does not know that the tile instructions touch memory.
INLINE void complete_memory_accesses(void) {
    __asm__ volatile("" ::: "memory");
}

// A macro, because a tile's number must be a literal.
#define ADD_PRODUCTS(type, sums, left, right)                                                                      \
    if (type == BF16)                                                                                              \
        _tile_dpbf16ps(sums, left, right);                                                                         \
    else                                                                                                           \
        _tile_dpbusd(sums, left, right)

INLINE void multiply_with_tiles(Type type, bool has_lower_half, const BlockProduct *product) {
    float *upper = product->sums;
    float *lower = upper + HALF * product->sums_stride;
    Index stride = 4 * product->sums_stride;
    complete_memory_accesses();
    if (product->adds) {
        _tile_loadd(0, upper, stride);
        _tile_loadd(1, upper + HALF, stride);
        _tile_loadd(2, lower, stride);
        _tile_loadd(3, lower + HALF, stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }

    // Each step asks memory for a few lines. Many at once would take the buffers that the tiles load through.
    Ahead ahead = product->ahead;
    Index steps = divide_up(product->words, STEP);
    Index bytes_in_step = bytes_in_turn(ahead, steps);
    Index lines_in_step = product->destination ? divide_up(product->destination->count, steps) : 0;
    for (Index step = 0; step < steps; step++) {
        const uint32_t *left = product->left.data + step * STEP * BLOCK;
        const uint32_t *right = product->right.data + step * STEP * BLOCK;
        // The right block is used again at once, so the left one is kept from taking its place in the cache.
        _tile_stream_loadd(4, left, LEFT_STRIDE);
        _tile_loadd(6, right, RIGHT_STRIDE);
        ADD_PRODUCTS(type, 0, 4, 6);
        fetch(take_ahead(&ahead, bytes_in_step));
        _tile_loadd(7, right + HALF, RIGHT_STRIDE);
        ADD_PRODUCTS(type, 1, 4, 7);
        fetch_cache_lines(product->destination, step * lines_in_step, lines_in_step);
        if (has_lower_half) {
            _tile_stream_loadd(5, left + HALF * STEP, LEFT_STRIDE);
            ADD_PRODUCTS(type, 2, 5, 6);
            ADD_PRODUCTS(type, 3, 5, 7);
        }
    }

    _tile_stored(0, upper, stride);
    _tile_stored(1, upper + HALF, stride);
    if (has_lower_half) {
        _tile_stored(2, lower, stride);
        _tile_stored(3, lower + HALF, stride);
    }
    complete_memory_accesses();
}

void multiply_block(const BlockProduct *product) {
    if (product->left.type == FP32)
        multiply_with_vectors(FP32, *product);
    else if (product->left.type == INT16)
        multiply_with_vectors(INT16, *product);
    else if (product->left.type == BF16)
        multiply_with_tiles(BF16, product->rows > HALF, product);
    else
        multiply_with_tiles(INT8, product->rows > HALF, product);
}
