// Reading and writing a matrix a vector at a time, in fp32 whatever its own type.
#pragma once

#include "vector.h"

#define REQUIRE(condition)                                                                                         \
    if (!(condition))                                                                                              \
    return BAD_ARGUMENT

INLINE Index bytes_of(Type type) {
    return type == FP32 ? 4 : type == BF16 || type == INT16 ? 2 : type == INT8 ? 1 : 8;
}

INLINE bool is_quantized(Type type) {
    return type == INT8 || type == INT16;
}

INLINE Matrix matrix_at(void *data, Type type, Index rows, Index columns, Index row_stride) {
    return (Matrix){data, type, rows, columns, row_stride, 1};
}

INLINE char *address(const Matrix *matrix, Index row, Index column) {
    return matrix->data + (row * matrix->row_stride + column * matrix->column_stride) * bytes_of(matrix->type);
}

INLINE float *fp32_row(const Matrix *matrix, Index row) {
    return (float *)matrix->data + row * matrix->row_stride;
}

// At most so many rows and columns, from this corner on.
INLINE Matrix part_of(const Matrix *matrix, Index row, Index column, Index rows, Index columns) {
    Matrix part = *matrix;
    part.data = address(matrix, row, column);
    part.rows = MIN(rows, matrix->rows - row);
    part.columns = MIN(columns, matrix->columns - column);
    return part;
}

INLINE Matrix transposed(Matrix matrix) {
    return (Matrix){matrix.data, matrix.type, matrix.columns, matrix.rows, matrix.column_stride, matrix.row_stride};
}

INLINE bool has_plain_rows(const Matrix *matrix) {
    return matrix->column_stride == 1 || matrix->columns <= 1;
}

INLINE bool is_operand(const Matrix *matrix) {
    return has_plain_rows(matrix) || matrix->row_stride == 1 || matrix->rows <= 1;
}

// These two also accept an optional argument that is absent.
INLINE bool is_floats(const Matrix *matrix, Index rows, Index columns) {
    return !matrix ||
           (matrix->type <= BF16 && matrix->rows == rows && matrix->columns == columns && has_plain_rows(matrix));
}

INLINE bool is_fp32(const Matrix *matrix, Index rows, Index columns) {
    return !matrix || (matrix->type == FP32 && is_floats(matrix, rows, columns));
}

// A whole vector if `count` bytes are enough for one, and otherwise those bytes and then zeros.
INLINE Words load_up_to(const char *from, Index count) {
    return __builtin_expect(count >= VECTOR_BYTES, 1) ? (Words)load(from) : load_first_bytes(from, count);
}

// Values from `column` on, in a row of `count` values. Past its end they read as zero.
INLINE Floats load_values(const char *row, Type type, Index column, Index count) {
    if (__builtin_expect(column + LANES <= count, 1))
        return type == FP32 ? load(row + 4 * column) : load_bf16(row + 2 * column);
    if (column >= count)
        return all(0);
    Words rest = load_first_bytes(row + column * bytes_of(type), (count - column) * bytes_of(type));
    return type == FP32 ? (Floats)rest : load_bf16(&rest);
}

// Likewise. Nothing is written past the row's end.
INLINE void store_values(char *row, Type type, Index column, Index count, Floats values) {
    if (__builtin_expect(column + LANES <= count, 1)) {
        if (type == FP32)
            store(row + 4 * column, values);
        else
            store_bf16(row + 2 * column, values);
    } else if (column < count) {
        Words words = type == FP32 ? (Words)values : join_as_bf16(values, values);
        store_first_bytes(row + column * bytes_of(type), words, (count - column) * bytes_of(type));
    }
}

// One row of a matrix. It is a copy, so the compiler knows that a store does not change it.
typedef struct {
    char *data;
    Type type;
    Index count;
} Row;

INLINE Row row_of(const Matrix *matrix, Index row) {
    return (Row){address(matrix, row, 0), matrix->type, matrix->columns};
}

INLINE Floats read_at(Row row, Index column) {
    return load_values(row.data, row.type, column, row.count);
}

INLINE void write_at(Row row, Index column, Floats values) {
    store_values(row.data, row.type, column, row.count, values);
}

// Which lanes lie before `end`, of a vector that starts at `column`.
INLINE Ints lanes_before(Index column, Index end) {
    return lane_numbers() < (int32_t)(end - column);
}

// From a matrix that is at least as large, converting the type.
static inline void copy_values(Matrix from, Matrix to) {
    for (Index row = 0; row < to.rows; row++) {
        Row source = row_of(&from, row);
        Row target = row_of(&to, row);
        for (Index column = 0; column < to.columns; column += LANES)
            write_at(target, column, read_at(source, column));
    }
}

static inline void sum_rows(Matrix rows, Row total) {
    for (Index column = 0; column < total.count; column += LANES) {
        Floats sum = all(0);
        for (Index row = 0; row < rows.rows; row++)
            sum += read_at(row_of(&rows, row), column);
        write_at(total, column, sum);
    }
}
