// The innermost loop of every multiplication.
#include "multiply.h"

INLINE const char *fetch_lines(const char *ahead, Index lines) {
    for (Index line = 0; line < lines; line++)
        __builtin_prefetch(ahead + line * CACHE_LINE, 0, 2);
    return lines ? ahead + lines * CACHE_LINE : ahead;
}

INLINE Floats add_products(Type type, Floats sums, Words left, Words right) {
    if (type == FP32)
        return sums + (Floats)left * (Floats)right;
    if (type == BF16)
        return add_bf16_products(sums, left, right);
    return (Floats)add_int8_products((Ints)sums, left, right);
}

// The part of a block whose sums fit in the registers. `type` and `rows` are constants wherever this is inlined.
INLINE void multiply_in_registers(Type type, int rows, const BlockProduct *part) {
    Floats sums[ROWS_IN_REGISTERS][VECTORS_IN_REGISTERS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            sums[row][vector] = part->adds ? load(part->sums + row * part->sums_stride + vector * LANES) : all(0);
    }

    const char *ahead = part->ahead;
    for (Index first_word = 0; first_word < part->words; first_word += STEP) {
        ahead = fetch_lines(ahead, part->lines_ahead);
        const uint32_t *left = part->left.data + first_word * BLOCK;
        const uint32_t *right = part->right.data + first_word * BLOCK;
        const uint32_t *end = left + MIN(STEP, part->words - first_word);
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

    float *results = part->sums;
    Index stride = part->sums_stride;
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < VECTORS_IN_REGISTERS; vector++)
            store(results + row * stride + vector * LANES, sums[row][vector]);
    }
}

INLINE void multiply_with_vectors(Type type, const BlockProduct *product) {
    enum { COLUMNS = VECTORS_IN_REGISTERS * LANES };
    int row_passes = divide_up(product->rows, ROWS_IN_REGISTERS);
    BlockProduct part = *product;
    part.lines_ahead = divide_up(product->lines_ahead, row_passes * (BLOCK / COLUMNS));

    for (int column = 0; column < BLOCK; column += COLUMNS) {
        int row = 0;
        for (int passes_left = row_passes; passes_left > 0; passes_left--) {
            // Even passes, because one of very few rows would wait for its own sums.
            int rows = ((int)product->rows - row) / passes_left;
            part.left.data = product->left.data + row * STEP;
            part.right.data = product->right.data + column;
            part.sums = product->sums + row * product->sums_stride + column;
            UNROLL
            for (int constant = 1; constant <= ROWS_IN_REGISTERS; constant++)
                if (rows == constant)
                    multiply_in_registers(type, constant, &part);
            if (part.ahead)
                part.ahead += part.lines_ahead * CACHE_LINE * divide_up(part.words, STEP);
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
        multiply_with_vectors(FP32, product);
    else if (product->left.type == BF16)
        multiply_with_vectors(BF16, product);
    else
        multiply_with_vectors(INT8, product);
}
#endif

int64_t largest_int8_weight(void) {
    return LARGEST_INT8_WEIGHT;
}
