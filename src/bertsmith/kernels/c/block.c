// The innermost loop of every multiplication.
#include "multiply.h"

INLINE Floats add_products(Type type, Floats sums, Words left, Words right) {
    if (type == FP32)
        return sums + (Floats)left * (Floats)right;
    if (type == BF16)
        return add_bf16_products(sums, left, right);
    if (type == INT16)
        return (Floats)add_int16_products((Ints)sums, left, right);
    return (Floats)add_int8_products((Ints)sums, left, right);
}

enum { COLUMNS_IN_REGISTERS = VECTORS_IN_REGISTERS * LANES };

// The part of a block whose sums fit in the registers. `type` and `rows` are constants wherever this is inlined.
INLINE void multiply_in_registers(Type type, int rows, BlockProduct *product, Index first_row, Index first_column,
                                  Index bytes_in_step) {
    float *results = product->sums + first_row * product->sums_stride + first_column;
    Floats sums[ROWS_IN_REGISTERS][VECTORS_IN_REGISTERS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            sums[row][vector] =
                product->adds ? load(results + row * product->sums_stride + vector * LANES) : all(0);
    }

    const uint32_t *right = product->right.data + first_column;
    for (Index first_word = 0; first_word < product->words; first_word += STEP) {
        fetch(take_ahead(&product->ahead, bytes_in_step));
        const uint32_t *left = product->left.data + first_word * BLOCK + first_row * STEP;
        const uint32_t *end = left + MIN(STEP, product->words - first_word);
        do {
            Words columns[VECTORS_IN_REGISTERS];
            UNROLL
            for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
                columns[vector] = (Words)load(right + vector * LANES);
            UNROLL
            for (int row = 0; row < rows; row++) {
                Words repeated = left[row * STEP] + (Words){0};
                UNROLL
                for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
                    sums[row][vector] = add_products(type, sums[row][vector], repeated, columns[vector]);
            }
            right += BLOCK;
        } while (++left < end);
    }

    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            store(results + row * product->sums_stride + vector * LANES, sums[row][vector]);
    }
}

INLINE void multiply_with_vectors(Type type, BlockProduct product) {
    fetch_cache_lines(product.destination, 0, product.destination ? product.destination->count : 0);
    Index row_passes = divide_up(product.rows, ROWS_IN_REGISTERS);
    Index steps = BLOCK / COLUMNS_IN_REGISTERS * row_passes * divide_up(product.words, STEP);
    Index bytes_in_step = bytes_in_turn(product.ahead, steps);
    // The passes are nearly even, because one of very few rows would wait for its own sums.
    Index fewest_rows = product.rows / row_passes;
    Index longer_passes = product.rows % row_passes;
    for (Index column = 0; column < BLOCK; column += COLUMNS_IN_REGISTERS) {
        for (Index pass = 0, row = 0; pass < row_passes; pass++) {
            Index rows = fewest_rows + (pass < longer_passes);
            UNROLL
            for (int constant = ROWS_IN_REGISTERS; constant > 0; constant--)
                if (rows == constant)
                    multiply_in_registers(type, constant, &product, row, column, bytes_in_step);
            row += rows;
        }
    }
}

#ifdef WITH_AMX
#include "sets/amx.h"
#else
void start_multiplying(void) {
}

void stop_multiplying(void) {
}

void multiply_block(const BlockProduct *product) {
    if (product->left.type == FP32)
        multiply_with_vectors(FP32, *product);
    else if (product->left.type == BF16)
        multiply_with_vectors(BF16, *product);
    else if (product->left.type == INT16)
        multiply_with_vectors(INT16, *product);
    else
        multiply_with_vectors(INT8, *product);
}
#endif

int64_t largest_int8_pair(void) {
    return LARGEST_INT8_PAIR;
}
