// The projection onto the vocabulary with its softmax, forward and backward. A chunk of the vocabulary is done at
// a time, so the weight is read from memory once in each pass, and the logits never leave the cache.
#include <math.h>

#include "multiply.h"

typedef struct {
    Type type;
    Index rows;
    Index width;
    Index chunk;
    Index chunks;
    Index shares;  // of the chunks, a task each
    const Matrix *weight;
    const int64_t *targets;
    const Matrix *exponentials;
    Packed input;
    // Forward
    const float *gains;  // of the weight's columns, in integers
    const Matrix *bias;
    const Matrix *largest;
    const Matrix *sums;
    const Matrix *target_logits;
    // Backward
    const Matrix *vectors;  // the input as it came
    const Matrix *factors;
    float scale;
    const Matrix *input_gradients;
    const Matrix *weight_gradient;
    const Matrix *bias_gradient;
} Job;

static Matrix chunk_of(const Job *job, const Matrix *by_word, Index chunk) {
    return part_of(by_word, chunk * job->chunk, 0, job->chunk, job->width);
}

// The rows of the chunk after this one, which are in main memory.
static Ahead next_chunk(const Job *job, const Matrix *matrix, Index chunk, Index rows_in_chunk) {
    if (chunk + 1 == job->chunks)
        return NOTHING_AHEAD;
    Matrix rows = part_of(matrix, (chunk + 1) * rows_in_chunk, 0, rows_in_chunk, matrix->columns);
    return (Ahead){rows.data, rows.rows * rows.columns * bytes_of(rows.type)};
}

// Turns one row's products into logits, and then into what `word_loss` gives for it.
static void exponentiate(const Job *job, Index chunk, Index row, float *logits, const float *bias) {
    Index count = job->chunk;
    Floats largest = all(-INFINITY);
    for (Index word = 0; word < count; word += LANES) {
        Floats values = load(logits + word) + load(bias + word);
        store(logits + word, values);
        largest = larger(largest, values);
    }
    float top = largest_lane(largest);

    Row exponentials = row_of(job->exponentials, chunk * job->rows + row);
    Floats sum = all(0);
    for (Index word = 0; word < count; word += LANES) {
        Floats values = power_of_2((load(logits + word) - top) * LOG2_E);
        write_at(exponentials, word, values);
        sum += values;
    }
    fp32_row(job->largest, chunk)[row] = top;
    fp32_row(job->sums, chunk)[row] = sum_of_lanes(sum);

    Index target = job->targets[row] - chunk * count;
    if (target >= 0 && target < count)
        fp32_row(job->target_logits, 0)[row] = logits[target];
}

static void forward_chunk(const Job *job, Index chunk, Scratch scratch) {
    Matrix weight = chunk_of(job, job->weight, chunk);
    Packed packed_weight =
        packed_at(take(&scratch, packed_bytes(job->type, job->chunk, job->width)), job->type, job->width);
    pack_smoothed(weight, job->gains, RIGHT, packed_weight);

    // Past the end of the vocabulary, the products stay zero and the bias gives them no probability.
    float *bias = take(&scratch, 4 * job->chunk);
    for (Index word = 0; word < job->chunk; word++)
        bias[word] = word < weight.rows ? fp32_row(job->bias, 0)[chunk * job->chunk + word] : -INFINITY;
    float *logits = take(&scratch, 4 * BLOCK * job->chunk);
    if (weight.rows < job->chunk)
        memset(logits, 0, 4 * BLOCK * job->chunk);

    Ahead ahead = next_chunk(job, job->weight, chunk, job->chunk);
    Index bytes_in_block = bytes_in_turn(ahead, divide_up(job->rows, BLOCK));
    for (Index first_row = 0; first_row < job->rows; first_row += BLOCK) {
        Matrix products = matrix_at(logits, FP32, MIN(BLOCK, job->rows - first_row), weight.rows, job->chunk);
        Packed input = packed_from(job->input, first_row, 0);
        multiply(input, packed_weight, job->width, products, false, take_ahead(&ahead, bytes_in_block));
        for (Index row = 0; row < products.rows; row++)
            exponentiate(job, chunk, first_row + row, fp32_row(&products, row), bias);
    }
}

static void forward_task(const void *argument, Index share, Scratch scratch) {
    const Job *job = argument;
    Index end = share_start(job->chunks, job->shares, share + 1, 1);
    for (Index chunk = share_start(job->chunks, job->shares, share, 1); chunk < end; chunk++)
        forward_chunk(job, chunk, scratch);
}

// Fills `gradient` [R, chunk] with that of the logits, but for the targets, and gives the bias its own.
static void logit_gradient(const Job *job, Index chunk, Matrix gradient, Index words, Scratch scratch) {
    Index count = job->chunk;
    float *column_sums = memset(take(&scratch, 4 * count), 0, 4 * count);
    for (Index row = 0; row < job->rows; row++) {
        Row exponentials = row_of(job->exponentials, chunk * job->rows + row);
        Row result = row_of(&gradient, row);
        float factor = fp32_row(job->factors, chunk)[row];
        Index target = job->targets[row] - chunk * count;
        for (Index word = 0; word < count; word += LANES) {
            Floats values = read_at(exponentials, word) * factor;
            if (target >= word && target < word + LANES)
                values = where(lane_numbers() == (int32_t)(target - word), all(0), values);
            write_at(result, word, values);
            store(column_sums + word, load(column_sums + word) + values);
        }
    }
    memcpy(fp32_row(job->bias_gradient, 0) + chunk * count, column_sums, 4 * words);
}

static void add_multiple(Row sums, float factor, Row values) {
    for (Index column = 0; column < sums.count; column += LANES)
        write_at(sums, column, read_at(sums, column) + factor * read_at(values, column));
}

// A target's gradient is far larger than the others', which would be rounded to zero beside it.
static void add_targets(const Job *job, Index chunk, Matrix input_sums) {
    for (Index row = 0; row < job->rows; row++) {
        Index target = job->targets[row];
        Index word = target - chunk * job->chunk;
        if (word < 0 || word >= job->chunk)
            continue;
        float exponential = read_at(row_of(job->exponentials, chunk * job->rows + row), word)[0];
        float gradient = exponential * fp32_row(job->factors, chunk)[row] - job->scale;
        add_multiple(row_of(&input_sums, row), gradient, row_of(job->weight, target));
        add_multiple(row_of(job->weight_gradient, target), gradient, row_of(job->vectors, row));
        fp32_row(job->bias_gradient, 0)[target] += gradient;
    }
}

static Index input_sums_bytes(const Job *job) {
    return 4 * round_up(job->rows, BLOCK) * round_up(job->width, BLOCK);
}

static Index gradient_bytes(const Job *job) {
    return job->rows * job->chunk * bytes_of(job->exponentials->type);
}

static void backward_task(const void *argument, Index share, Scratch scratch) {
    const Job *job = argument;
    void *zeros = memset(take(&scratch, input_sums_bytes(job)), 0, input_sums_bytes(job));
    Matrix input_sums = matrix_at(zeros, FP32, job->rows, job->width, round_up(job->width, BLOCK));
    Matrix gradient =
        matrix_at(take(&scratch, gradient_bytes(job)), job->exponentials->type, job->rows, job->chunk, job->chunk);

    Index end = share_start(job->chunks, job->shares, share + 1, 1);
    for (Index chunk = share_start(job->chunks, job->shares, share, 1); chunk < end; chunk++) {
        Matrix weight = chunk_of(job, job->weight, chunk);
        logit_gradient(job, chunk, gradient, weight.rows, scratch);
        Matrix of_words = part_of(&gradient, 0, 0, job->rows, weight.rows);

        Scratch rest = scratch;
        Packed by_word = pack_into_scratch(transposed(of_words), LEFT, job->type, &rest);
        Ahead own_weight = {weight.data, weight.rows * job->width * bytes_of(weight.type)};
        multiply_into(by_word, job->input, job->rows, chunk_of(job, job->weight_gradient, chunk), own_weight);

        rest = scratch;
        Packed by_row = pack_into_scratch(of_words, LEFT, job->type, &rest);
        Packed packed_weight = pack_into_scratch(transposed(weight), RIGHT, job->type, &rest);
        multiply(by_row, packed_weight, weight.rows, input_sums, true,
                 next_chunk(job, job->exponentials, chunk, job->rows));
        add_targets(job, chunk, input_sums);
    }
    copy_values(input_sums, part_of(job->input_gradients, share * job->rows, 0, job->rows, job->width));
}

// What both passes share.
static Status begin(Job *job, const Matrix *input, const Matrix *weight, int64_t type, const Matrix *targets,
                    const Matrix *exponentials) {
    REQUIRE(type >= FP32 && type <= INT16 && (type != INT8 || MAX(input->rows, input->columns) <= DEEPEST_INT8));
    job->type = type;
    job->rows = input->rows;
    job->width = input->columns;
    job->chunk = exponentials->columns;
    REQUIRE(job->chunk > 0 && job->chunk % BLOCK == 0 && job->rows > 0 && job->width > 0);
    job->chunks = divide_up(weight->rows, job->chunk);
    job->weight = weight;
    job->targets = (const int64_t *)targets->data;
    job->exponentials = exponentials;
    REQUIRE(is_floats(input, job->rows, job->width) && is_floats(weight, weight->rows, job->width));
    REQUIRE(is_floats(exponentials, job->chunks * job->rows, job->chunk));
    REQUIRE(targets->type == INT64 && targets->columns == job->rows && has_plain_rows(targets));
    for (Index row = 0; row < job->rows; row++)
        REQUIRE(job->targets[row] >= 0 && job->targets[row] < weight->rows);
    return DONE;
}

Status word_loss(Index threads, const Matrix *input, const Matrix *weight, int64_t type, const Matrix *bias,
                 const Matrix *targets, const Matrix *exponentials, const Matrix *largest, const Matrix *sums,
                 const Matrix *target_logits) {
    Job job = {.bias = bias, .largest = largest, .sums = sums, .target_logits = target_logits};
    REQUIRE(begin(&job, input, weight, type, targets, exponentials) == DONE);
    REQUIRE(is_fp32(bias, 1, weight->rows) && is_fp32(target_logits, 1, job.rows));
    REQUIRE(is_fp32(largest, job.chunks, job.rows) && is_fp32(sums, job.chunks, job.rows));
    Index input_bytes = packed_bytes(type, job.rows, job.width);
    char *memory = allocate(input_bytes + room_for(4 * 2 * (job.rows + job.width)));
    if (!memory)
        return NO_MEMORY;
    Gains of_columns = gains_at((float *)(memory + input_bytes), job.width);
    Gains of_rows = gains_at(of_columns.up + job.width, job.rows);
    Status status = is_quantized(type) ? find_gains(threads, input, of_rows, of_columns) : DONE;
    job.input = packed_at(memory, type, job.width);
    job.gains = of_columns.up;
    job.shares = MIN(job.chunks, 8 * threads);
    Index scratch_bytes = packed_bytes(type, job.chunk, job.width) + 4 * (BLOCK + 1) * job.chunk;
    if (status == DONE) {
        pack_smoothed(*input, of_columns.down, LEFT, job.input);
        status = run_tasks(threads, job.shares, forward_task, &job, scratch_bytes);
    }
    release(memory);
    return status;
}

Status word_loss_backward(Index threads, const Matrix *input, const Matrix *weight, int64_t type,
                          const Matrix *targets, const Matrix *exponentials, const Matrix *factors, double scale,
                          const Matrix *input_gradients, const Matrix *weight_gradient,
                          const Matrix *bias_gradient) {
    Job job = {
        .vectors = input,
        .factors = factors,
        .scale = scale,
        .input_gradients = input_gradients,
        .weight_gradient = weight_gradient,
        .bias_gradient = bias_gradient,
    };
    REQUIRE(begin(&job, input, weight, type, targets, exponentials) == DONE);
    job.shares = input_gradients->rows / job.rows;
    REQUIRE(is_fp32(factors, job.chunks, job.rows) && is_floats(input_gradients, job.shares * job.rows, job.width));
    REQUIRE(is_floats(weight_gradient, weight->rows, job.width) && is_fp32(bias_gradient, 1, weight->rows));
    Index by_row = packed_bytes(type, job.rows, job.chunk) + packed_bytes(type, job.width, job.chunk);
    Index by_word = packed_bytes(type, job.chunk, job.rows);
    Index scratch_bytes = input_sums_bytes(&job) + room_for(gradient_bytes(&job)) + MAX(by_row, by_word);
    void *memory = allocate(packed_bytes(type, job.width, job.rows));
    if (!memory)
        return NO_MEMORY;
    job.input = packed_at(memory, type, job.rows);
    Status status = pack_on_threads(threads, transposed(*input), NULL, job.input);
    if (status == DONE)
        status = run_tasks(threads, job.shares, backward_task, &job, scratch_bytes);
    release(memory);
    return status;
}
