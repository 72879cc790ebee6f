// Whole products of packed operands that fit in the cache, on one thread.
#include "multiply.h"

static Index blocks_in(Matrix matrix) {
    return divide_up(matrix.rows, BLOCK) * divide_up(matrix.columns, BLOCK);
}

void multiply(Packed left, Packed right, Index depth, Matrix sums, bool adds, Ahead ahead) {
    Index bytes_in_block = bytes_in_turn(ahead, blocks_in(sums));
    BlockProduct product = {.words = words_for(left.type, depth), .sums_stride = sums.row_stride, .adds = adds};
    for (Index row = 0; row < sums.rows; row += BLOCK) {
        product.left = packed_from(left, row, 0);
        product.rows = MIN(BLOCK, sums.rows - row);
        for (Index column = 0; column < sums.columns; column += BLOCK) {
            product.right = packed_from(right, column, 0);
            product.sums = fp32_row(&sums, row) + column;
            product.ahead = take_ahead(&ahead, bytes_in_block);
            multiply_block(&product);
        }
    }
}

void multiply_into(Packed left, Packed right, Index depth, Matrix result, Ahead ahead) {
    _Alignas(CACHE_LINE) float sums[BLOCK * BLOCK];
    Index bytes_in_block = bytes_in_turn(ahead, blocks_in(result));
    CacheLines destination;
    BlockProduct product = {
        .words = words_for(left.type, depth),
        .sums = sums,
        .sums_stride = BLOCK,
        .destination = &destination,
    };
    for (Index row = 0; row < result.rows; row += BLOCK) {
        product.left = packed_from(left, row, 0);
        product.rows = MIN(BLOCK, result.rows - row);
        for (Index column = 0; column < result.columns; column += BLOCK) {
            Matrix target = part_of(&result, row, column, BLOCK, BLOCK);
            product.right = packed_from(right, column, 0);
            product.ahead = take_ahead(&ahead, bytes_in_block);
            destination.count = 0;
            add_cache_lines(&destination, target);
            multiply_block(&product);
            copy_values(matrix_at(sums, FP32, BLOCK, BLOCK, BLOCK), target);
        }
    }
}
