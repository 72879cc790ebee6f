// A linear layer. A task computes a rectangle of the output: it packs its rows of the input, which then stay in
// the second-level cache while the weight streams past them.
#include "linear.h"

// A slice of the depth is multiplied at a time, so that a block of the weight stays in a nearer cache. A task takes
// the most rows if a slice has at most half of its words.
#if defined(WITH_AMX)
enum { SLICE_WORDS = 768, MOST_ROWS = 512, MOST_DEEP_ROWS = 256, ROW_STEP = 32 };
#elif LANES == 16
enum { SLICE_WORDS = 512, MOST_ROWS = 192, MOST_DEEP_ROWS = 192, ROW_STEP = 8 };
#else
enum { SLICE_WORDS = 256, MOST_ROWS = 128, MOST_DEEP_ROWS = 128, ROW_STEP = 8 };
#endif
// With several slices a task keeps all its sums, so it takes no more columns than this.
enum { MOST_KEPT_COLUMNS = 1024 };

typedef struct {
    Layer layer;
    Index row_shares;
    Index column_shares;
    Index slices;
} Job;

// One slice of a task's rows, times one block of the weight.
typedef struct {
    Packed input;
    Packed weight;
    Index words;
    bool is_first;
    bool is_last;
    const uint32_t *next_weight;
} Pass;

// With a `sums_stride` of 0, every block of rows uses the same sums.
static void multiply_pass(const Layer *layer, Pass pass, Index first_row, Index column, Index rows, float *sums,
                          Index sums_stride) {
    // The blocks share the fetching of the weight that comes next, which is often in main memory.
    Ahead ahead = {(const char *)pass.next_weight, 4 * BLOCK * pass.words};
    Index bytes_in_block = bytes_in_turn(ahead, divide_up(rows, BLOCK));
    for (Index row = 0; row < rows; row += BLOCK) {
        BlockProduct product = {
            .left = packed_from(pass.input, row, 0),
            .right = pass.weight,
            .rows = MIN(BLOCK, rows - row),
            .words = pass.words,
            .sums = sums + row * sums_stride,
            .sums_stride = BLOCK,
            .adds = !pass.is_first,
            .ahead = take_ahead(&ahead, bytes_in_block),
        };
        CacheLines destination;
        if (pass.is_last) {
            list_destination(layer, first_row + row, column, product.rows, &destination);
            product.destination = &destination;
        }
        multiply_block(&product);
        if (pass.is_last)
            finish_block(layer, first_row + row, column, &product);
    }
}

static Index slice_depth(const Job *job) {
    Index depth_step = STEP * values_in_word(job->layer.weight.type);
    return round_up(divide_up(job->layer.input->columns, job->slices), depth_step);
}

static Index sums_bytes(const Job *job, Index rows, Index columns) {
    return 4 * (job->slices > 1 ? round_up(rows, BLOCK) * round_up(columns, BLOCK) : BLOCK * BLOCK);
}

static void task(const void *argument, Index number, Scratch scratch) {
    const Job *job = argument;
    const Layer *layer = &job->layer;
    Type type = layer->weight.type;
    Index row_share = number / job->column_shares;
    Index column_share = number % job->column_shares;
    Index first_row = share_start(layer->output->rows, job->row_shares, row_share, ROW_STEP);
    Index rows = share_start(layer->output->rows, job->row_shares, row_share + 1, ROW_STEP) - first_row;
    Index first_column = share_start(layer->output->columns, job->column_shares, column_share, BLOCK);
    Index end_column = share_start(layer->output->columns, job->column_shares, column_share + 1, BLOCK);
    if (rows == 0 || first_column == end_column)
        return;

    Index depth = layer->input->columns;
    Matrix input = part_of(layer->input, first_row, 0, rows, depth);
    Packed codes = {0};
    if (is_quantized(type)) {  // a row's scale depends on all its slices
        codes = packed_at(take(&scratch, packed_bytes(type, rows, depth)), type, depth);
        quantize(input, layer->smoothing, LEFT, codes);
    }

    float *sums = take(&scratch, sums_bytes(job, rows, end_column - first_column));
    Index sums_stride = job->slices > 1 ? BLOCK : 0;
    Index slice = slice_depth(job);
    for (Index start = 0; start < depth; start += slice) {
        Scratch rest = scratch;
        Matrix input_slice = part_of(&input, 0, start, rows, slice);
        Pass pass = {
            .input = codes.data ? packed_from(codes, 0, start) : pack_into_scratch(input_slice, LEFT, type, &rest),
            .words = words_for(type, input_slice.columns),
            .is_first = start == 0,
            .is_last = start + slice >= depth,
        };
        for (Index column = first_column; column < end_column; column += BLOCK) {
            pass.weight = packed_from(layer->weight, column, start);
            if (column + BLOCK < end_column)
                pass.next_weight = packed_from(layer->weight, column + BLOCK, start).data;
            else
                pass.next_weight = packed_from(layer->weight, first_column, pass.is_last ? 0 : start + slice).data;
            float *column_sums = sums + (column - first_column) / BLOCK * round_up(rows, BLOCK) * sums_stride;
            multiply_pass(layer, pass, first_row, column, rows, column_sums, sums_stride);
        }
    }

    if (layer->norm && job->column_shares == 1) {
        Matrix output = part_of(layer->output, first_row, 0, rows, end_column);
        Matrix gain = part_of(layer->norm, 0, 0, 1, end_column);
        Matrix bias = part_of(layer->norm, 1, 0, 1, end_column);
        normalise_rows(output, gain, bias, layer->epsilon, scratch);
    }
}

// Rectangles that suit the cache, in a number that keeps all threads busy to the end.
static Job plan(Layer layer, Index threads) {
    Index rows = layer.output->rows;
    Index columns = layer.output->columns;
    Job job = {.layer = layer};
    Index words = words_for(layer.weight.type, layer.input->columns);
    job.slices = divide_up(words, SLICE_WORDS);
    job.row_shares = divide_up(rows, words > SLICE_WORDS / 2 ? MOST_DEEP_ROWS : MOST_ROWS);
    job.column_shares = job.slices > 1 ? divide_up(columns, MOST_KEPT_COLUMNS) : 1;
    if (job.row_shares * job.column_shares >= 8 * threads)
        return job;

    // Of the ways to cut it into a multiple of `threads`, the one that reads least of the input and the weight.
    Job best = job;
    Index least_read = INT64_MAX;
    for (Index row_shares = job.row_shares; row_shares < job.row_shares + threads; row_shares++) {
        Index column_shares = job.column_shares;
        while (row_shares * column_shares % threads)
            column_shares++;
        Index read = rows * column_shares + columns * row_shares;
        if (read < least_read) {
            least_read = read;
            best.row_shares = row_shares;
            best.column_shares = column_shares;
        }
    }
    return best;
}

static Index scratch_bytes(const Job *job) {
    const Layer *layer = &job->layer;
    Index rows = round_up(divide_up(layer->output->rows, job->row_shares), ROW_STEP);
    Index columns = divide_up(layer->output->columns, job->column_shares);
    Index depth = is_quantized(layer->weight.type) ? layer->input->columns : slice_depth(job);
    return sums_bytes(job, rows, columns) + packed_bytes(layer->weight.type, rows, depth) +
           norm_scratch_bytes(columns);
}

Status run_layer(Index threads, Layer layer) {
    Type type = layer.weight.type;
    Index rows = layer.output->rows;
    Index depth = layer.input->columns;
    Index columns = layer.output->columns;
    REQUIRE(type != INT8 || depth <= DEEPEST_INT8);
    if (layer.activation == GELU && (type == BF16 || type == INT8))
        layer.activation = ROUGH_GELU;
    // Even a single row takes as long as reading the weight does.
    threads = threads_for(threads, MAX(rows, 8) * columns * words_for(type, depth) / LANES);
    Job job = plan(layer, threads);
    Status status = run_tasks(threads, job.row_shares * job.column_shares, task, &job, scratch_bytes(&job));
    if (status != DONE || !layer.norm || job.column_shares == 1)
        return status;
    // No task had whole rows to normalise.
    Matrix norm_gain = part_of(layer.norm, 0, 0, 1, columns);
    Matrix norm_bias = part_of(layer.norm, 1, 0, 1, columns);
    return layer_norm(threads, layer.output, layer.output, &norm_gain, &norm_bias, layer.epsilon);
}

Status linear(Index threads, const Matrix *input, const Matrix *packed, const Matrix *output, const Matrix *bias,
              int64_t activation, const Matrix *gate, const Matrix *residual, const Matrix *smoothing,
              const Matrix *norm, double epsilon) {
    Index rows = input->rows;
    Index depth = input->columns;
    Index columns = output->columns;
    REQUIRE(input->type <= BF16 && is_operand(input) && depth > 0);
    REQUIRE(packed->type <= INT16 && holds_packed(packed, columns, depth));
    REQUIRE(is_floats(output, rows, columns) && is_floats(bias, 1, columns) && is_fp32(norm, 2, columns));
    REQUIRE(is_floats(gate, rows, columns) && is_floats(residual, rows, columns));
    REQUIRE(!smoothing || (is_fp32(smoothing, 2, depth) && is_quantized(packed->type) && has_plain_rows(input)));
    if (rows == 0 || columns == 0)
        return DONE;
    Layer layer = {
        .input = input,
        .weight = packed_at(packed->data, packed->type, depth),
        .output = output,
        .bias = bias,
        .activation = activation,
        .gate = gate,
        .residual = residual,
        .norm = norm,
        .epsilon = epsilon,
    };
    if (smoothing)
        layer.smoothing = (Smoothing){fp32_row(smoothing, 0), fp32_row(smoothing, 1)};
    return run_layer(threads, layer);
}
