// A linear layer in training: its three multiplications, each with the packing of its right operand.
#include "linear.h"

// Packs `right`, and runs `layer` with it.
static Status multiply_by(Index threads, Layer layer, Matrix right, const float *gains, Type type) {
    void *memory = allocate(packed_bytes(type, right.rows, right.columns));
    if (!memory)
        return NO_MEMORY;
    layer.weight = packed_at(memory, type, right.columns);
    Status status = pack_on_threads(threads, right, gains, layer.weight);
    if (status == DONE)
        status = run_layer(threads, layer);
    release(memory);
    return status;
}

// The depth of the forward pass is the input's columns, and that of the weight's gradient is its rows.
static Status forward_in_integers(Index threads, Layer layer, const Matrix *weight, Type type,
                                  const Matrix *packed_input, const Matrix *row_gains) {
    const Matrix *input = layer.input;
    float *memory = allocate(4 * 2 * (input->rows + input->columns));
    if (!memory)
        return NO_MEMORY;
    Gains of_rows = gains_at(memory, input->rows);
    Gains of_columns = gains_at(memory + 2 * input->rows, input->columns);
    Status status = find_gains(threads, input, of_rows, of_columns);
    if (status == DONE && packed_input) {
        memcpy(row_gains->data, of_rows.up, 4 * input->rows);
        Packed packed = packed_at(packed_input->data, type, input->rows);
        status = pack_on_threads(threads, transposed(*input), of_rows.down, packed);
    }
    layer.smoothing.gains = of_columns.down;
    if (status == DONE)
        status = multiply_by(threads, layer, *weight, of_columns.up, type);
    release(memory);
    return status;
}

Status linear_forward(Index threads, const Matrix *input, const Matrix *weight, int64_t type, const Matrix *output,
                      const Matrix *bias, int64_t activation, const Matrix *residual, double dropout_rate,
                      int64_t seed, const Matrix *slopes, const Matrix *packed_input, const Matrix *row_gains) {
    Index rows = input->rows;
    Index depth = input->columns;
    Index columns = weight->rows;
    REQUIRE(type >= FP32 && type <= INT16 && rows > 0 && depth > 0 && columns > 0);
    REQUIRE(is_floats(input, rows, depth) && is_floats(weight, columns, depth) && is_floats(bias, 1, columns));
    REQUIRE(is_floats(output, rows, columns) && is_floats(residual, rows, columns));
    REQUIRE(is_floats(slopes, rows, columns) && dropout_rate >= 0 && dropout_rate < 1);
    REQUIRE(!packed_input || (packed_input->type == type && holds_packed(packed_input, depth, rows) && row_gains));
    REQUIRE(is_fp32(row_gains, 1, rows));
    Layer layer = {
        .input = input,
        .output = output,
        .bias = bias,
        .activation = activation,
        .residual = residual,
        .slopes = slopes,
        .dropout = dropout_of(dropout_rate, seed),
    };
    if (is_quantized(type))
        return forward_in_integers(threads, layer, weight, type, packed_input, row_gains);
    return multiply_by(threads, layer, *weight, NULL, type);
}

// Takes the output's gradient back through the dropout and the activation, to that of the product.
typedef struct {
    const Matrix *gradient;
    const Matrix *slopes;
    Dropout dropout;
    Matrix result;  // or the gradient itself, if nothing changes it
    Matrix column_sums;
} Epilogue;

static void epilogue_task(const void *argument, Index part, Scratch scratch) {
    (void)scratch;
    const Epilogue job = *(const Epilogue *)argument;
    bool writes = job.result.data != job.gradient->data;
    float *sums = memset(fp32_row(&job.column_sums, part), 0, 4 * job.column_sums.columns);
    for (Index row = part * ROWS_IN_PARTIAL_SUM; row < MIN(job.result.rows, (part + 1) * ROWS_IN_PARTIAL_SUM);
         row++) {
        Row gradient = row_of(job.gradient, row);
        Row slopes = job.slopes ? row_of(job.slopes, row) : gradient;
        Row result = row_of(&job.result, row);
        uint32_t key = key_of_row(job.dropout, row);
        for (Index column = 0; column < job.result.columns; column += LANES) {
            Floats values = read_at(gradient, column);
            if (job.dropout.threshold)
                values *= dropout_factors(job.dropout, key, column);
            if (job.slopes)
                values *= read_at(slopes, column);
            if (writes)
                write_at(result, column, values);
            store(sums + column, load(sums + column) + values);
        }
    }
}

Status linear_backward(Index threads, const Matrix *gradient, const Matrix *input, const Matrix *row_gains,
                       const Matrix *weight, int64_t type, const Matrix *slopes, double dropout_rate, int64_t seed,
                       const Matrix *input_gradient, const Matrix *weight_gradient, const Matrix *bias_gradient) {
    Index rows = gradient->rows;
    Index depth = weight->columns;
    Index columns = weight->rows;
    REQUIRE(type >= FP32 && type <= INT16 && rows > 0 && depth > 0 && columns > 0);
    REQUIRE(is_floats(gradient, rows, columns) && is_floats(slopes, rows, columns));
    REQUIRE(is_floats(weight, columns, depth) && is_floats(weight_gradient, columns, depth));
    REQUIRE(is_floats(input_gradient, rows, depth) && is_floats(bias_gradient, 1, columns));
    REQUIRE(dropout_rate >= 0 && dropout_rate < 1 && is_fp32(row_gains, 1, rows) && (input || !weight_gradient));
    if (weight_gradient && is_quantized(type))
        REQUIRE(input->type == type && holds_packed(input, depth, rows) && row_gains);
    REQUIRE(is_quantized(type) || is_floats(input, rows, depth));

    Epilogue epilogue = {gradient, slopes, dropout_of(dropout_rate, seed), *gradient, {0}};
    Type result_type = type == BF16 ? BF16 : gradient->type;
    Index result_bytes = slopes || dropout_rate ? rows * columns * bytes_of(result_type) : 0;
    Index parts = divide_up(rows, ROWS_IN_PARTIAL_SUM);
    Index padded = round_up(columns, STEP);
    char *memory = allocate(4 * parts * padded + room_for(result_bytes));
    if (!memory)
        return NO_MEMORY;
    epilogue.column_sums = matrix_at(memory, FP32, parts, padded, padded);
    if (result_bytes)
        epilogue.result = matrix_at(memory + 4 * parts * padded, result_type, rows, columns, columns);
    Status status = DONE;
    if (result_bytes || bias_gradient)
        status = run_tasks(threads_for(threads, rows * columns / 4), parts, epilogue_task, &epilogue, 0);
    if (status == DONE && bias_gradient)
        sum_rows(epilogue.column_sums, row_of(bias_gradient, 0));

    Layer to_input = {.input = &epilogue.result, .output = input_gradient};
    if (status == DONE && input_gradient)
        status = multiply_by(threads, to_input, transposed(*weight), NULL, type);

    Matrix by_column = transposed(epilogue.result);
    Layer to_weight = {.input = &by_column, .output = weight_gradient};
    if (status == DONE && weight_gradient && is_quantized(type)) {
        to_weight.weight = packed_at(input->data, type, rows);
        to_weight.smoothing.gains = fp32_row(row_gains, 0);
        status = run_layer(threads, to_weight);
    } else if (status == DONE && weight_gradient) {
        status = multiply_by(threads, to_weight, transposed(*input), NULL, type);
    }
    release(memory);
    return status;
}
