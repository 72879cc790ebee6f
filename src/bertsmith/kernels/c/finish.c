// What follows a linear layer's multiplication, forward and backward. Each step is a pass over one block.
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

INLINE void read_columns(const Matrix *matrix, Index row, Index column, Floats values[VECTORS]) {
    UNROLL
    for (int vector = 0; vector < VECTORS; vector++)
        values[vector] = matrix ? read_at(row_of(matrix, row), column + vector * LANES) : all(0);
}

static void add_bias(const Layer *layer, Index column, Index rows, Floats sums[][VECTORS]) {
    Floats bias[VECTORS];
    read_columns(layer->bias, 0, column, bias);
    for (Index row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++)
            sums[row][vector] += bias[vector];
    }
}

static void dequantize_and_add_bias(const Layer *layer, Index column, Index rows, Floats sums[][VECTORS],
                                    const TokenScale *tokens) {
    Floats bias[VECTORS];
    Floats weight_scales[VECTORS];
    Floats code_sums[VECTORS];
    read_columns(layer->bias, 0, column, bias);
    read_columns(layer->weight_scaling, 0, column, weight_scales);
    read_columns(layer->weight_scaling, 1, column, code_sums);
    for (Index row = 0; row < rows; row++) {
        TokenScale token = tokens[row];
        UNROLL
        for (int vector = 0; vector < VECTORS; vector++) {
            Floats sum = __builtin_convertvector((Ints)sums[row][vector], Floats) - token.zero * code_sums[vector];
            sums[row][vector] = sum * (token.scale * weight_scales[vector]) + bias[vector];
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

void finish_block(const Layer *layer, Index row, Index column, Index rows, float *block, const TokenScale *scales) {
    Floats(*sums)[VECTORS] = (void *)block;
    if (is_quantized(layer->weight.type))
        dequantize_and_add_bias(layer, column, rows, sums, scales);
    else if (layer->bias)
        add_bias(layer, column, rows, sums);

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

typedef struct {
    const Matrix *gradient;
    const Matrix *result;
    const Matrix *column_sums;
    const Matrix *slopes;
    Dropout dropout;
} BackwardJob;

static void backward_task(const void *argument, Index share, Scratch scratch) {
    const BackwardJob job = *(const BackwardJob *)argument;
    Index columns = job.gradient->columns;
    Index padded = round_up(columns, LANES);
    float *sums = memset(take(&scratch, 4 * padded), 0, 4 * padded);
    Index end = share_start(job.gradient->rows, job.column_sums->rows, share + 1, 1);
    for (Index row = share_start(job.gradient->rows, job.column_sums->rows, share, 1); row < end; row++) {
        Row gradient = row_of(job.gradient, row);
        Row slopes = job.slopes ? row_of(job.slopes, row) : gradient;
        Row result = job.result ? row_of(job.result, row) : gradient;
        uint32_t key = key_of_row(job.dropout, row);
        for (Index column = 0; column < columns; column += LANES) {
            Floats values = read_at(gradient, column);
            if (job.dropout.threshold)
                values *= dropout_factors(job.dropout, key, column);
            if (job.slopes)
                values *= read_at(slopes, column);
            if (job.result)
                write_at(result, column, values);
            store(sums + column, load(sums + column) + values);
        }
    }
    memcpy(fp32_row(job.column_sums, share), sums, 4 * columns);
}

Status linear_backward(Index threads, const Matrix *gradient, const Matrix *result, const Matrix *column_sums,
                       const Matrix *slopes, double dropout_rate, int64_t seed) {
    Index rows = gradient->rows;
    Index columns = gradient->columns;
    REQUIRE(is_floats(gradient, rows, columns) && is_floats(result, rows, columns));
    REQUIRE(is_floats(slopes, rows, columns) && is_fp32(column_sums, column_sums->rows, columns));
    REQUIRE(dropout_rate >= 0 && dropout_rate < 1);
    BackwardJob job = {gradient, result, column_sums, slopes, dropout_of(dropout_rate, seed)};
    threads = threads_for(threads, rows * columns / 4);
    return run_tasks(threads, column_sums->rows, backward_task, &job, room_for(4 * columns));
}
