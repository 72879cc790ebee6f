// Layer normalisation, forward and backward.
#include "linear.h"

typedef struct {
    const Matrix *input;
    const Matrix *gain;
    float epsilon;
    Index shares;  // of the rows
    // Forward
    const Matrix *bias;
    const Matrix *output;
    // Backward
    const Matrix *gradient;
    const Matrix *input_gradient;
    const Matrix *gain_sums;
    const Matrix *bias_sums;
} Job;

// Puts a row in `centred`, less its mean and with zeros after its end. Returns 1 over its standard deviation.
INLINE float centre(Row input, float epsilon, float *centred) {
    Floats sum = all(0);
    for (Index column = 0; column < input.count; column += LANES)
        sum += read_at(input, column);
    float mean = sum_of_lanes(sum) / input.count;

    Floats squares = all(0);
    for (Index column = 0; column < input.count; column += LANES) {
        Floats values = read_at(input, column) - mean;
        if (column + LANES > input.count)
            values = where(lanes_before(column, input.count), values, all(0));
        store(centred + column, values);
        squares += values * values;
    }
    return 1 / __builtin_sqrtf(sum_of_lanes(squares) / input.count + epsilon);
}

// A vector of parameters in fp32, with zeros after its end.
static float *padded_copy(const Matrix *vector, Index columns, Scratch *scratch) {
    float *copy = memset(take(scratch, 4 * columns), 0, room_for(4 * columns));
    if (vector)
        copy_values(*vector, matrix_at(copy, FP32, 1, columns, columns));
    return copy;
}

static void forward_task(const void *argument, Index share, Scratch scratch) {
    const Job *job = argument;
    Index columns = job->input->columns;
    float *centred = take(&scratch, 4 * columns);
    const float *gain = padded_copy(job->gain, columns, &scratch);
    const float *bias = padded_copy(job->bias, columns, &scratch);
    Index end = share_start(job->input->rows, job->shares, share + 1, 1);
    for (Index row = share_start(job->input->rows, job->shares, share, 1); row < end; row++) {
        float scale = centre(row_of(job->input, row), job->epsilon, centred);
        Row output = row_of(job->output, row);
        for (Index column = 0; column < columns; column += LANES)
            write_at(output, column, load(centred + column) * scale * load(gain + column) + load(bias + column));
    }
}

void normalise_rows(Matrix rows, Matrix gain, Matrix bias, double epsilon, Scratch scratch) {
    Job job = {.input = &rows, .gain = &gain, .epsilon = epsilon, .shares = 1, .bias = &bias, .output = &rows};
    forward_task(&job, 0, scratch);
}

static void backward_task(const void *argument, Index share, Scratch scratch) {
    const Job *job = argument;
    Index columns = job->input->columns;
    float *centred = take(&scratch, 4 * columns);
    const float *gain = padded_copy(job->gain, columns, &scratch);
    float *gain_sums = padded_copy(NULL, columns, &scratch);
    float *bias_sums = padded_copy(NULL, columns, &scratch);
    Index end = share_start(job->input->rows, job->shares, share + 1, 1);
    for (Index row = share_start(job->input->rows, job->shares, share, 1); row < end; row++) {
        float scale = centre(row_of(job->input, row), job->epsilon, centred);
        Row gradient = row_of(job->gradient, row);
        Floats sum = all(0);
        Floats sum_along_output = all(0);
        for (Index column = 0; column < columns; column += LANES) {
            Floats incoming = read_at(gradient, column);
            Floats along_output = incoming * load(centred + column) * scale;
            store(gain_sums + column, load(gain_sums + column) + along_output);
            store(bias_sums + column, load(bias_sums + column) + incoming);
            sum += incoming * load(gain + column);
            sum_along_output += along_output * load(gain + column);
        }

        // The norm undoes any shift or stretch of its input, so those two parts of the gradient are taken out.
        float shift = sum_of_lanes(sum) / columns;
        float stretch = sum_of_lanes(sum_along_output) / columns * scale;
        Row result = row_of(job->input_gradient, row);
        for (Index column = 0; column < columns; column += LANES) {
            Floats incoming = read_at(gradient, column) * load(gain + column);
            write_at(result, column, (incoming - shift - load(centred + column) * stretch) * scale);
        }
    }
    memcpy(fp32_row(job->gain_sums, share), gain_sums, 4 * columns);
    memcpy(fp32_row(job->bias_sums, share), bias_sums, 4 * columns);
}

Status layer_norm(Index threads, const Matrix *input, const Matrix *output, const Matrix *gain, const Matrix *bias,
                  double epsilon) {
    Index rows = input->rows;
    Index columns = input->columns;
    REQUIRE(is_floats(input, rows, columns) && is_floats(output, rows, columns));
    REQUIRE(is_floats(gain, 1, columns) && is_floats(bias, 1, columns));
    threads = threads_for(threads, rows * columns / 2);
    Job job = {.input = input, .gain = gain, .epsilon = epsilon, .shares = threads, .bias = bias, .output = output};
    return run_tasks(threads, job.shares, forward_task, &job, norm_scratch_bytes(columns));
}

Status layer_norm_backward(Index threads, const Matrix *input, const Matrix *gradient, const Matrix *gain,
                           double epsilon, const Matrix *input_gradient, const Matrix *gain_gradient,
                           const Matrix *bias_gradient) {
    Index rows = input->rows;
    Index columns = input->columns;
    REQUIRE(is_floats(input, rows, columns) && is_floats(gradient, rows, columns) && is_floats(gain, 1, columns));
    REQUIRE(is_floats(input_gradient, rows, columns));
    REQUIRE(is_floats(gain_gradient, 1, columns) && is_floats(bias_gradient, 1, columns));
    Index shares = rows / ROWS_IN_PARTIAL_SUM + 1;
    float *memory = allocate(4 * 2 * shares * columns);
    if (!memory)
        return NO_MEMORY;
    Matrix gain_sums = matrix_at(memory, FP32, shares, columns, columns);
    Matrix bias_sums = matrix_at(memory + shares * columns, FP32, shares, columns, columns);
    Job job = {
        .input = input,
        .gain = gain,
        .epsilon = epsilon,
        .shares = shares,
        .gradient = gradient,
        .input_gradient = input_gradient,
        .gain_sums = &gain_sums,
        .bias_sums = &bias_sums,
    };
    threads = threads_for(threads, rows * columns);
    Status status = run_tasks(threads, shares, backward_task, &job, 4 * room_for(4 * columns));
    sum_rows(gain_sums, row_of(gain_gradient, 0));
    if (bias_gradient)
        sum_rows(bias_sums, row_of(bias_gradient, 0));
    release(memory);
    return status;
}
