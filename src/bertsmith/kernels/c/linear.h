// What linear.c, quantize.c, finish.c and norm.c share.
#pragma once

#include "dropout.h"
#include "multiply.h"

// The arguments of `linear`.
typedef struct {
    const Matrix *input;
    Packed weight;
    const Matrix *output;
    const Matrix *bias;
    Activation activation;
    const Matrix *gate;
    const Matrix *residual;
    const Matrix *input_scaling;
    const Matrix *weight_scaling;
    const Matrix *slopes;
    Dropout dropout;
    const Matrix *norm;
    double epsilon;
} Layer;

// A token's value is (code - zero) * scale.
typedef struct {
    float scale;
    float zero;
} TokenScale;

// `codes` is a left operand. `buffer` has room for one row, in whole vectors.
void quantize(Matrix input, const Matrix *scaling, Packed codes, TokenScale *scales, float *buffer);

// In place. It takes `norm_scratch_bytes`.
void normalise_rows(Matrix rows, Matrix gain, Matrix bias, double epsilon, Scratch scratch);

INLINE Index norm_scratch_bytes(Index columns) {
    return 3 * room_for(4 * columns);
}

// What `finish_block` will read and write, so that it can be fetched while the block is being multiplied.
void list_destination(const Layer *layer, Index row, Index column, Index rows, CacheLines *lines);
// Does all that follows the multiplication, to a block of sums that is still in the cache, and writes the output.
void finish_block(const Layer *layer, Index row, Index column, Index rows, float *sums, const TokenScale *scales);
