// Whole products of packed operands that fit in the cache, on one thread.
#include "multiply.h"

static Index blocks_in(Matrix matrix) {
    return divide_up(matrix.rows, BLOCK) * divide_up(matrix.columns, BLOCK);
}

// The block's sums as floats, into `results`, which may be the sums themselves.
INLINE void dequantize_block(const BlockProduct *product, float *results, Index stride, bool adds) {
    const float *sums = product->sums;
    const Scaling *left = product->left.scaling;
    Index rows = product->rows;
    for (Index column = 0; column < BLOCK; column += LANES) {
        RightScaling right = right_scaling(product->right, column);
        for (Index row = 0; row < rows; row++) {
            Floats values = dequantize(load(sums + row * BLOCK + column), left, row, right);
            float *result = results + row * stride + column;
            store(result, adds ? load(result) + values : values);
        }
    }
}

void multiply(Packed left, Packed right, Index depth, Matrix sums, bool adds, Ahead ahead) {
    Index bytes_in_block = bytes_in_turn(ahead, blocks_in(sums));
    _Alignas(CACHE_LINE) float integer_sums[BLOCK * BLOCK];
    bool is_integer = is_quantized(left.type);
    BlockProduct product = {
        .words = words_for(left.type, depth),
        .sums_stride = is_integer ? BLOCK : sums.row_stride,
        .adds = adds && !is_integer,
    };
    for (Index row = 0; row < sums.rows; row += BLOCK) {
        product.left = packed_from(left, row, 0);
        product.rows = MIN(BLOCK, sums.rows - row);
        for (Index column = 0; column < sums.columns; column += BLOCK) {
            product.right = packed_from(right, column, 0);
            float *results = fp32_row(&sums, row) + column;
            product.sums = is_integer ? integer_sums : results;
            product.ahead = take_ahead(&ahead, bytes_in_block);
            multiply_block(&product);
            if (is_integer)
                dequantize_block(&product, results, sums.row_stride, adds);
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
            if (is_quantized(left.type))
                dequantize_block(&product, sums, BLOCK, false);
            copy_values(matrix_at(sums, FP32, BLOCK, BLOCK, BLOCK), target);
        }
    }
}
