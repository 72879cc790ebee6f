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

#if SUMS_INT8_IN_HALVES
// One step of so many rows. The 16-bit sums wrap around, so they need only end within their range.
INLINE void multiply_narrow_step(int rows, const uint32_t *left, const uint32_t *right,
                                 const Ints starts[VECTORS_IN_REGISTERS], float *results, Index stride) {
    Ints sums[ROWS_IN_REGISTERS][VECTORS_IN_REGISTERS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            sums[row][vector] = starts[vector];
    }
    for (int word = 0; word < STEP; word++) {
        Words columns[VECTORS_IN_REGISTERS];
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            columns[vector] = (Words)load(right + word * BLOCK + vector * LANES);
        UNROLL
        for (int row = 0; row < rows; row++) {
            Words repeated = left[row * STEP + word] + (Words){0};
            UNROLL
            for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
                sums[row][vector] = add_int8_products(sums[row][vector], repeated, columns[vector]);
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++) {
            float *result = results + row * stride + vector * LANES;
            store(result, (Floats)((Words)load(result) + (Words)widen_int8_sums(sums[row][vector])));
        }
    }
}

// A function of its own, because it needs every vector register of AVX2.
static __attribute__((noinline)) void multiply_narrow_rows(Index rows, const uint32_t *left, const uint32_t *right,
                                                           const Ints *starts, float *results, Index stride) {
    UNROLL
    for (int constant = ROWS_IN_REGISTERS; constant > 0; constant -= 2)
        if (rows == constant)
            multiply_narrow_step(constant, left, right, starts, results, stride);
}

// What cancels the 128 that each left code is shifted by.
INLINE void find_starts(const uint32_t *right, Ints starts[BLOCK / LANES]) {
    typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES)));
    Ints sums[BLOCK / LANES] = {0};
    UNROLL
    for (int word = 0; word < STEP; word++) {
        UNROLL
        for (int vector = 0; vector < BLOCK / LANES; vector++)
            sums[vector] = add_int8_products(sums[vector], 0x80808080 + (Words){0},
                                             (Words)load(right + word * BLOCK + vector * LANES));
    }
    UNROLL
    for (int vector = 0; vector < BLOCK / LANES; vector++)
        starts[vector] = (Ints)(-(Halves)sums[vector]);
}

INLINE void multiply_int8(BlockProduct product) {
    fetch_cache_lines(product.destination, 0, product.destination ? product.destination->count : 0);
    for (Index row = 0; !product.adds && row < product.rows; row++) {
        UNROLL
        for (int column = 0; column < BLOCK; column += LANES)
            store(product.sums + row * product.sums_stride + column, all(0));
    }
    Index bytes_in_pass = bytes_in_turn(product.ahead, product.words / STEP * (BLOCK / COLUMNS_IN_REGISTERS));
    for (Index word = 0; word < product.words; word += STEP) {
        Ints starts[BLOCK / LANES];
        find_starts(product.right.data + word * BLOCK, starts);
        for (Index column = 0; column < BLOCK; column += COLUMNS_IN_REGISTERS) {
            fetch(take_ahead(&product.ahead, bytes_in_pass));
            const uint32_t *right = product.right.data + word * BLOCK + column;
            for (Index row = 0; row < product.rows; row += ROWS_IN_REGISTERS) {
                const uint32_t *left = product.left.data + word * BLOCK + row * STEP;
                float *results = product.sums + row * product.sums_stride + column;
                Index rows = MIN(ROWS_IN_REGISTERS, round_up(product.rows - row, 2));
                multiply_narrow_rows(rows, left, right, starts + column / LANES, results, product.sums_stride);
            }
        }
    }
}
#else
INLINE void multiply_int8(BlockProduct product) {
    multiply_with_vectors(INT8, product);
}
#endif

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
        multiply_int8(*product);
}
#endif
