// Whole products of packed operands that fit in the cache, on one thread.
#include "multiply.h"

static void multiply_at(Packed left, Packed right, Index depth, Index row, Index column, Matrix sums, bool adds) {
    multiply_block(&(BlockProduct){
        .left = packed_from(left, row, 0),
        .right = packed_from(right, column, 0),
        .rows = sums.rows,
        .words = words_for(left.type, depth),
        .sums = (float *)sums.data,
        .sums_stride = sums.row_stride,
        .adds = adds,
    });
}

void multiply(Packed left, Packed right, Index depth, Matrix sums, bool adds) {
    for (Index row = 0; row < sums.rows; row += BLOCK)
        for (Index column = 0; column < sums.columns; column += BLOCK)
            multiply_at(left, right, depth, row, column, part_of(&sums, row, column, BLOCK, BLOCK), adds);
}

void multiply_into(Packed left, Packed right, Index depth, Matrix result) {
    _Alignas(CACHE_LINE) float block[BLOCK * BLOCK];
    for (Index row = 0; row < result.rows; row += BLOCK) {
        for (Index column = 0; column < result.columns; column += BLOCK) {
            Matrix target = part_of(&result, row, column, BLOCK, BLOCK);
            Matrix sums = matrix_at(block, FP32, target.rows, BLOCK, BLOCK);
            multiply_at(left, right, depth, row, column, sums, false);
            copy_values(sums, target);
        }
    }
}
