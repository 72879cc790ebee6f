// Laying out an operand as multiply.h describes, a square of LANES lines by LANES words at a time.
#include "multiply.h"

// Successive words of one line, from a source whose lines are contiguous.
INLINE Words words_of_line(const Matrix *source, Type from, Type to, Index line, Index word) {
    Index depth = word * values_in_word(to);
    if (line >= source->rows || depth >= source->columns)
        return (Words){0};
    const char *values = source->data + line * source->row_stride * bytes_of(from);
    if (from == to)
        return load_up_to(values + 4 * word, source->columns * bytes_of(from) - 4 * word);
    Floats first = load_values(values, from, depth, source->columns);
    if (to == FP32)
        return (Words)first;
    return join_as_bf16(first, load_values(values, from, depth + LANES, source->columns));
}

INLINE Floats value_of_lines(const Matrix *source, Type from, Index line, Index depth) {
    if (depth >= source->columns)
        return all(0);
    return load_values(source->data + depth * source->column_stride * bytes_of(from), from, line, source->rows);
}

// One word of successive lines, from a transposed source.
INLINE Words word_of_lines(const Matrix *source, Type from, Type to, Index line, Index word) {
    if (to == FP32)
        return (Words)value_of_lines(source, from, line, word);
    Floats first = value_of_lines(source, from, line, 2 * word);
    Floats second = value_of_lines(source, from, line, 2 * word + 1);
    if (from == BF16)
        return (Words)first >> 16 | (Words)second;
    return join_as_bf16((Floats)zip_first_halves((Words)first, (Words)second),
                        (Floats)zip_second_halves((Words)first, (Words)second));
}

// The processor does not foresee reads of so many short runs at once.
INLINE void fetch_square(Matrix source, Type from, Type to, Index line, Index word) {
    source.type = from;
    Matrix square = part_of(&source, line, word * values_in_word(to), LANES, LANES * values_in_word(to));
    fetch_rows(has_plain_rows(&source) ? square : transposed(square));
}

// A left operand is written along its lines, and a right one across them.
INLINE void store_square(Words square[LANES], Side side, Packed packed, Index line, Index word) {
    uint32_t *step = packed.data + line / BLOCK * packed.block_stride + word / STEP * STEP * BLOCK;
    uint32_t *corner =
        side == LEFT ? step + line % BLOCK * STEP + word % STEP : step + word % STEP * BLOCK + line % BLOCK;
    Index stride = side == LEFT ? STEP : BLOCK;
    UNROLL
    for (int vector = 0; vector < LANES; vector++)
        store(corner + vector * stride, (Floats)square[vector]);
}

// Each reads the source in the order in which it lies in memory. The types are constants wherever they are inlined.
INLINE void pack_plain(Matrix source, Type from, Type to, Side side, Packed packed, Index lines, Index words) {
    for (Index line = 0; line < lines; line += LANES) {
        for (Index word = 0; word < words; word += LANES) {
            Words square[LANES];
            UNROLL
            for (int vector = 0; vector < LANES; vector++)
                square[vector] = words_of_line(&source, from, to, line + vector, word);
            if (line + LANES < source.rows)
                fetch_square(source, from, to, line + LANES, word);
            if (side == RIGHT)
                transpose(square);
            store_square(square, side, packed, line, word);
        }
    }
}

INLINE void pack_transposed(Matrix source, Type from, Type to, Side side, Packed packed, Index lines, Index words) {
    for (Index word = 0; word < words; word += LANES) {
        for (Index line = 0; line < lines; line += LANES) {
            Words square[LANES];
            UNROLL
            for (int vector = 0; vector < LANES; vector++)
                square[vector] = word_of_lines(&source, from, to, line, word + vector);
            if (word + LANES < words)
                fetch_square(source, from, to, line, word + LANES);
            if (side == LEFT)
                transpose(square);
            store_square(square, side, packed, line, word);
        }
    }
}

INLINE void pack_as(Matrix source, Type from, Type to, Side side, Packed packed) {
    Index lines = round_up(source.rows, side == LEFT ? BLOCK / 2 : BLOCK);  // AMX reads half a left block or all
    Index words = round_up(words_for(to, source.columns), STEP);
    if (from == INT8 || has_plain_rows(&source))
        pack_plain(source, from, to, side, packed, lines, words);
    else
        pack_transposed(source, from, to, side, packed, lines, words);
}

void pack(Matrix source, Side side, Packed packed) {
    if (packed.type == INT8)
        pack_as(source, INT8, INT8, side, packed);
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
    Matrix weight;
    Packed packed;
} PackingJob;

// A task takes this many of the source's contiguous runs.
enum { RUNS_IN_TASK = 64 };

static void packing_task(const void *argument, Index number, Scratch scratch) {
    (void)scratch;
    const PackingJob *job = argument;
    const Matrix *weight = &job->weight;
    Index start = number * RUNS_IN_TASK;
    if (has_plain_rows(weight))
        pack(part_of(weight, start, 0, RUNS_IN_TASK, weight->columns), RIGHT, packed_from(job->packed, start, 0));
    else
        pack(part_of(weight, 0, start, weight->rows, RUNS_IN_TASK), RIGHT, packed_from(job->packed, 0, start));
}

Status pack_weight(Index threads, const Matrix *weight, const Matrix *packed) {
    REQUIRE(is_operand(weight) && packed->type <= INT8);
    REQUIRE(packed->type == INT8 ? weight->type == INT8 && has_plain_rows(weight) : weight->type <= BF16);
    REQUIRE(holds_packed(packed, weight->rows, weight->columns));
    PackingJob job = {*weight, packed_at(packed->data, packed->type, weight->columns)};
    Index tasks = divide_up(has_plain_rows(weight) ? weight->rows : weight->columns, RUNS_IN_TASK);
    return run_tasks(threads_for(threads, weight->rows * weight->columns / 4), tasks, packing_task, &job, 0);
}
