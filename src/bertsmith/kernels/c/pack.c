// Laying out an operand in floats as multiply.h describes, a square of LANES lines by LANES words at a time.
#include "multiply.h"

// Successive words of one line, from a square whose lines are contiguous.
INLINE Words words_of_line(Matrix square, Type to, Index line) {
    if (line >= square.rows)
        return (Words){0};
    Row values = row_of(&square, line);
    if (square.type == to)
        return load_up_to(values.data, values.count * bytes_of(to));
    if (to == FP32)
        return (Words)read_at(values, 0);
    return join_as_bf16(read_at(values, 0), read_at(values, LANES));
}

INLINE Floats value_of_lines(Matrix square, Index depth) {
    return depth < square.columns ? load_values(address(&square, 0, depth), square.type, 0, square.rows) : all(0);
}

// One word of successive lines, from a square that is transposed in memory.
INLINE Words word_of_lines(Matrix square, Type to, Index word) {
    if (to == FP32)
        return (Words)value_of_lines(square, word);
    Words first = (Words)value_of_lines(square, 2 * word);
    Words second = (Words)value_of_lines(square, 2 * word + 1);
    if (square.type == BF16)
        return first >> 16 | second;
    return join_as_bf16((Floats)zip_first_halves(first, second), (Floats)zip_second_halves(first, second));
}

INLINE void read_square(Matrix square, Type to, bool is_transposed, Words vectors[LANES]) {
    UNROLL
    for (int vector = 0; vector < LANES; vector++)
        vectors[vector] = is_transposed ? word_of_lines(square, to, vector) : words_of_line(square, to, vector);
}

// A left operand is written along its lines, and a right one across them.
INLINE void write_square(Words vectors[LANES], Side side, Packed packed, size_t line, size_t word) {
    uint32_t *corner = packed.data + line / BLOCK * packed.block_stride + word / STEP * STEP * BLOCK;
    corner += side == LEFT ? line % BLOCK * STEP + word % STEP : word % STEP * BLOCK + line % BLOCK;
    Index stride = side == LEFT ? STEP : BLOCK;
    UNROLL
    for (int vector = 0; vector < LANES; vector++)
        store(corner + vector * stride, (Floats)vectors[vector]);
}

// The types and `is_transposed` are constants wherever this is inlined.
INLINE void pack_square(Matrix source, bool is_transposed, Side side, Packed packed, Index line, Index word) {
    Index depth = word * values_in_word(packed.type);
    Index square_depth = LANES * values_in_word(packed.type);
    Words vectors[LANES];
    if (line + LANES <= source.rows && depth + square_depth <= source.columns) {
        // The usual case. With a constant size, no read needs a check.
        Matrix square = source;
        square.data = address(&source, line, depth);
        square.rows = LANES;
        square.columns = square_depth;
        read_square(square, packed.type, is_transposed, vectors);
    } else if (line < source.rows && depth < source.columns) {
        read_square(part_of(&source, line, depth, LANES, square_depth), packed.type, is_transposed, vectors);
    } else {
        UNROLL
        for (int vector = 0; vector < LANES; vector++)
            vectors[vector] = (Words){0};
    }
    if (is_transposed == (side == LEFT))
        transpose(vectors);
    write_square(vectors, side, packed, line, word);
}

// It reads the source in the order in which it lies in memory.
INLINE void pack_as(Matrix source, Type from, Type to, Side side, Packed packed) {
    source.type = from;
    packed.type = to;
    Index lines = round_up(source.rows, side == LEFT ? BLOCK / 2 : BLOCK);  // AMX reads half a left block or all
    Index words = round_up(words_for(to, source.columns), STEP);
    if (has_plain_rows(&source)) {
        source.column_stride = 1;
        for (Index line = 0; line < lines; line += LANES)
            for (Index word = 0; word < words; word += LANES)
                pack_square(source, false, side, packed, line, word);
    } else {
        source.row_stride = 1;
        for (Index word = 0; word < words; word += LANES)
            for (Index line = 0; line < lines; line += LANES)
                pack_square(source, true, side, packed, line, word);
    }
}

void pack(Matrix source, Side side, Packed packed) {
    if (is_quantized(packed.type))
        quantize(source, (Smoothing){0}, side, packed);
    else if (packed.type == BF16 && source.type == BF16)
        pack_as(source, BF16, BF16, side, packed);
    else if (packed.type == BF16)
        pack_as(source, FP32, BF16, side, packed);
    else if (source.type == BF16)
        pack_as(source, BF16, FP32, side, packed);
    else
        pack_as(source, FP32, FP32, side, packed);
}

typedef struct {
    Matrix source;
    const float *gains;
    Packed packed;
    Index tasks;
} PackingJob;

// A task takes a share of the source's contiguous runs, or of its lines if each of those needs a scale.
static bool is_shared_by_lines(const PackingJob *job) {
    return has_plain_rows(&job->source) || is_quantized(job->packed.type);
}

static void packing_task(const void *argument, Index number, Scratch scratch) {
    (void)scratch;
    const PackingJob *job = argument;
    const Matrix *source = &job->source;
    Index total = is_shared_by_lines(job) ? source->rows : source->columns;
    Index start = share_start(total, job->tasks, number, BLOCK);
    Index count = share_start(total, job->tasks, number + 1, BLOCK) - start;
    if (is_shared_by_lines(job))
        pack_smoothed(part_of(source, start, 0, count, source->columns), job->gains, RIGHT,
                      packed_from(job->packed, start, 0));
    else
        pack(part_of(source, 0, start, source->rows, count), RIGHT, packed_from(job->packed, 0, start));
}

Status pack_on_threads(Index threads, Matrix source, const float *gains, Packed packed) {
    PackingJob job = {source, gains, packed, 0};
    threads = threads_for(threads, source.rows * source.columns / 4);
    Index blocks = divide_up(is_shared_by_lines(&job) ? source.rows : source.columns, BLOCK);
    // Lines that lie side by side in memory are read fastest in wide strips.
    bool takes_strips = is_shared_by_lines(&job) && !has_plain_rows(&source);
    job.tasks = takes_strips ? MIN(blocks, threads) : divide_up(blocks, 2);
    return run_tasks(threads, job.tasks, packing_task, &job, 0);
}

Status pack_weight(Index threads, const Matrix *weight, const Matrix *packed) {
    REQUIRE(weight->type <= BF16 && is_operand(weight) && packed->type <= INT16);
    REQUIRE(holds_packed(packed, weight->rows, weight->columns));
    return pack_on_threads(threads, *weight, NULL, packed_at(packed->data, packed->type, weight->columns));
}
