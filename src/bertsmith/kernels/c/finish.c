// What follows a linear layer's multiplication. Each step is a pass over one block.
#include "activations.h"
#include "linear.h"

#define VECTORS (BLOCK / LANES)

void list_destination(const Layer *layer, Index row, Index column, Index rows, CacheLines *lines) {
    const Matrix *places[] = {layer->residual, layer->gate, layer->slopes, layer->output};
    lines->count = 0;
    for (size_t place = 0; place < sizeof places / sizeof *places; place++)
        if (places[place])
            add_cache_lines(lines, part_of(places[place], row, column, rows, BLOCK));
}

// `is_integer` is a constant wherever this is inlined.
INLINE void add_bias(const Layer *layer, Index column, const BlockProduct *product, bool is_integer) {
    Floats(*sums)[VECTORS] = (void *)product->sums;
    const Scaling *left = product->left.scaling;
    Index rows = product->rows;
    Floats bias[VECTORS];
    RightScaling right[VECTORS];
    UNROLL
    for (int vector = 0; vector < VECTORS; vector++) {
        bias[vector] = layer->bias ? read_at(row_of(layer->bias, 0), column + vector * LANES) : all(0);
        right[vector] = is_integer ? right_scaling(product->right, vector * LANES) : (RightScaling){0};
    }
    for (Index row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++) {
            Floats sum = is_integer ? dequantize(sums[row][vector], left, row, right[vector]) : sums[row][vector];
            sums[row][vector] = sum + bias[vector];
        }
    }
}

INLINE void activate_as(Activation activation, Index rows, Floats sums[][VECTORS], Floats slopes[][VECTORS]) {
    for (Index row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++) {
            Activated activated = activate(activation, sums[row][vector]);
            sums[row][vector] = activated.value;
            if (slopes)
                slopes[row][vector] = activated.slope;
        }
    }
}

// The usual activations get loops of their own.
INLINE void activate_block(Activation activation, Index rows, Floats sums[][VECTORS], Floats slopes[][VECTORS]) {
    if (activation == ROUGH_GELU)
        activate_as(ROUGH_GELU, rows, sums, slopes);
    else if (activation == GELU)
        activate_as(GELU, rows, sums, slopes);
    else
        activate_as(activation, rows, sums, slopes);
}

static void drop(Dropout dropout, Index first_row, Index column, Index rows, Floats sums[][VECTORS]) {
    for (Index row = 0; row < rows; row++) {
        uint32_t key = key_of_row(dropout, first_row + row);
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++)
            sums[row][vector] *= dropout_factors(dropout, key, column + vector * LANES);
    }
}

typedef enum { MULTIPLY_BY, ADD, WRITE_TO } Operation;

// Between a block and the same place in a matrix. Its `type` and `columns` are constants where that is possible.
INLINE void combine_as(Operation operation, Matrix part, Type type, Index columns, Floats block[][VECTORS]) {
    for (Index row = 0; row < part.rows; row++) {
        Row other = {part.data + row * part.row_stride * bytes_of(type), type, columns};
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++) {
            if (operation == MULTIPLY_BY)
                block[row][vector] *= read_at(other, vector * LANES);
            else if (operation == ADD)
                block[row][vector] += read_at(other, vector * LANES);
            else
                write_at(other, vector * LANES, block[row][vector]);
        }
    }
}

INLINE void combine(Operation operation, const Matrix *matrix, Index row, Index column, Index rows,
                    Floats block[][VECTORS]) {
    Matrix part = part_of(matrix, row, column, rows, BLOCK);
    if (part.columns < BLOCK)
        combine_as(operation, part, part.type, part.columns, block);
    else if (part.type == BF16)
        combine_as(operation, part, BF16, BLOCK, block);
    else
        combine_as(operation, part, FP32, BLOCK, block);
}

void finish_block(const Layer *layer, Index row, Index column, const BlockProduct *product) {
    Floats(*sums)[VECTORS] = (void *)product->sums;
    Index rows = product->rows;
    if (is_quantized(layer->weight.type))
        add_bias(layer, column, product, true);
    else if (layer->bias)
        add_bias(layer, column, product, false);

    if (layer->slopes) {
        Floats slopes[BLOCK][VECTORS];
        activate_block(layer->activation, rows, sums, slopes);
        combine(WRITE_TO, layer->slopes, row, column, rows, slopes);
    } else if (layer->activation != NO_ACTIVATION) {
        activate_block(layer->activation, rows, sums, NULL);
    }

    if (layer->gate)
        combine(MULTIPLY_BY, layer->gate, row, column, rows, sums);
    if (layer->dropout.threshold)
        drop(layer->dropout, row, column, rows, sums);
    if (layer->residual)
        combine(ADD, layer->residual, row, column, rows, sums);
    combine(WRITE_TO, layer->output, row, column, rows, sums);
}
