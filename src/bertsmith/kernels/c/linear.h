// What linear.c, training.c, finish.c and norm.c share.
#pragma once

#include "dropout.h"
#include "multiply.h"

// A sum over rows is taken in parts, whose number does not depend on the threads, so that runs repeat bit for bit.
enum { ROWS_IN_PARTIAL_SUM = 32 };

// The arguments of `linear` and of `linear_forward`.
typedef struct {
    const Matrix *input;
    Packed weight;
    const Matrix *output;
    const Matrix *bias;
    Activation activation;
    const Matrix *gate;
    const Matrix *residual;
    Smoothing smoothing;  // of the input
    const Matrix *slopes;
    Dropout dropout;
    const Matrix *norm;
    double epsilon;
} Layer;

Status run_layer(Index threads, Layer layer);

// In place. It takes `norm_scratch_bytes`.
void normalise_rows(Matrix rows, Matrix gain, Matrix bias, double epsilon, Scratch scratch);

INLINE Index norm_scratch_bytes(Index columns) {
    return 3 * room_for(4 * columns);
}

// What `finish_block` will read and write, so that it can be fetched while the block is being multiplied.
void list_destination(const Layer *layer, Index row, Index column, Index rows, CacheLines *lines);
// Does all that follows the multiplication, to a block of sums that is still in the cache, and writes the output.
void finish_block(const Layer *layer, Index row, Index column, const BlockProduct *product);
