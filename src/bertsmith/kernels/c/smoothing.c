// A few channels and tokens of a Transformer are a hundred times as large as the rest, and would use up a line's
// codes. As in SmoothQuant (Xiao et al., 2023), each is divided by the root of its largest value, and the other
// operand is multiplied by that root.
#include "multiply.h"

// For a row or a column of zeros.
#define SMALLEST_SIZE 1e-12f

typedef struct {
    const Matrix *values;
    float *of_rows;
    Matrix of_columns;  // a row for each share of the rows, in whole vectors
} Job;

INLINE void find_largest(const Job *job, Type type, Index share) {
    Index rows = job->values->rows;
    Index columns = job->values->columns;
    float *of_columns = memset(fp32_row(&job->of_columns, share), 0, 4 * job->of_columns.columns);
    Index end = share_start(rows, job->of_columns.rows, share + 1, 1);
    for (Index row = share_start(rows, job->of_columns.rows, share, 1); row < end; row++) {
        Row values = {address(job->values, row, 0), type, columns};
        Floats largest = all(0);
        for (Index column = 0; column < columns; column += LANES) {
            Floats sizes = magnitude(read_at(values, column));
            largest = larger(sizes, largest);
            store(of_columns + column, larger(sizes, load(of_columns + column)));
        }
        job->of_rows[row] = largest_lane(largest);
    }
}

static void task(const void *argument, Index share, Scratch scratch) {
    (void)scratch;
    const Job *job = argument;
    if (job->values->type == BF16)
        find_largest(job, BF16, share);
    else
        find_largest(job, FP32, share);
}

// `gains.up` holds the largest values at first.
static void take_roots(Gains gains, Index count) {
    for (Index start = 0; start < count; start += LANES) {
        Floats roots = square_root(larger(load_values((char *)gains.up, FP32, start, count), all(SMALLEST_SIZE)));
        store_values((char *)gains.up, FP32, start, count, roots);
        store_values((char *)gains.down, FP32, start, count, 1 / roots);
    }
}

Status find_gains(Index threads, const Matrix *values, Gains of_rows, Gains of_columns) {
    threads = threads_for(threads, values->rows * values->columns / LANES);
    Index padded = round_up(values->columns, STEP);
    float *partial = allocate(4 * threads * padded);
    if (!partial)
        return NO_MEMORY;
    Job job = {values, of_rows.up, matrix_at(partial, FP32, threads, padded, padded)};
    Status status = run_tasks(threads, threads, task, &job, 0);
    for (Index column = 0; column < values->columns; column += LANES) {
        Floats largest = all(0);
        for (Index share = 0; share < threads; share++)
            largest = larger(largest, load(partial + share * padded + column));
        store_values((char *)of_columns.up, FP32, column, values->columns, largest);
    }
    release(partial);
    take_roots(of_rows, values->rows);
    take_roots(of_columns, values->columns);
    return status;
}
