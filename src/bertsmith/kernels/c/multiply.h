// Matrix multiplication: sums [M, N] = left [M, K] @ right [N, K].T. K is the depth, and M and N count lines.
//
// Both operands are first packed, in blocks of 32 lines. Along the depth, values are grouped into words (vector.h),
// and words into steps of 16, with zeros after the last. Within a step,
//   - a left block is [32 lines][16 words], and
//   - a right block is [16 words][32 lines].
// That is what AMX's tiles read, and it suits the vector instructions too.
#pragma once

#include "matrix.h"
#include "threads.h"

enum { BLOCK = 32, STEP = 16, CACHE_LINE = 64 };
typedef enum { LEFT, RIGHT } Side;

typedef struct {
    uint32_t *data;
    Type type;
    Index block_stride;  // in words
} Packed;

INLINE Index values_in_word(Type type) {
    return type == FP32 ? 1 : type == INT8 ? 4 : 2;
}

INLINE Index words_for(Type type, Index depth) {
    return type == FP32   ? depth
           : type == INT8 ? divide_up(depth, 4)
                          : divide_up(depth, 2);  // with no real division
}

INLINE Packed packed_at(void *data, Type type, Index depth) {
    return (Packed){data, type, BLOCK * round_up(words_for(type, depth), STEP)};
}

INLINE Index packed_bytes(Type type, Index lines, Index depth) {
    return divide_up(lines, BLOCK) * packed_at(NULL, type, depth).block_stride * 4;
}

INLINE bool holds_packed(const Matrix *matrix, Index lines, Index depth) {
    bool is_contiguous = matrix->column_stride == 1 && matrix->row_stride == matrix->columns;
    Index bytes = matrix->rows * matrix->columns * bytes_of(matrix->type);
    return is_contiguous && bytes == packed_bytes(matrix->type, lines, depth);
}

// The rest of an operand, from the start of a block and of a step.
INLINE Packed packed_from(Packed packed, Index line, Index depth) {
    packed.data += line / BLOCK * packed.block_stride + words_for(packed.type, depth) * BLOCK;
    return packed;
}

// `source` is [lines, depth]. Floats are converted to the type of `packed`. Integers make only a right operand.
void pack(Matrix source, Side side, Packed packed);

INLINE Packed pack_into_scratch(Matrix source, Side side, Type type, Scratch *scratch) {
    Packed packed = packed_at(take(scratch, packed_bytes(type, source.rows, source.columns)), type, source.columns);
    pack(source, side, packed);
    return packed;
}

// Memory that will be read next, to be fetched into the cache during a multiplication.
typedef struct {
    const char *start;
    Index bytes;
} Ahead;

#define NOTHING_AHEAD ((Ahead){NULL, 0})

// Takes the first so many bytes off it.
INLINE Ahead take_ahead(Ahead *ahead, Index bytes) {
    Ahead first = {ahead->start, MIN(bytes, ahead->bytes)};
    if (first.bytes > 0) {
        ahead->start += first.bytes;
        ahead->bytes -= first.bytes;
    }
    return first;
}

INLINE void fetch(Ahead ahead) {
    for (Index byte = 0; byte < ahead.bytes; byte += CACHE_LINE)
        __builtin_prefetch(ahead.start + byte, 0, 2);
}

// How many bytes to fetch in each of so many turns.
INLINE Index bytes_in_turn(Ahead ahead, Index turns) {
    return ahead.bytes ? round_up(divide_up(ahead.bytes, turns), CACHE_LINE) : 0;
}

// The cache lines of the places where a block's result will go, or of what will be added to it: four at the most.
typedef struct {
    uintptr_t addresses[4 * BLOCK * 2];
    Index count;
} CacheLines;

INLINE void add_cache_lines(CacheLines *lines, Matrix block) {
    Index row_bytes = block.row_stride * bytes_of(block.type);
    for (Index byte = 0; byte < block.columns * bytes_of(block.type); byte += CACHE_LINE) {
        uintptr_t *addresses = lines->addresses + lines->count;
        for (Index row = 0; row < BLOCK; row++)  // a constant count is done in vectors
            addresses[row] = (uintptr_t)block.data + byte + row * row_bytes;
        lines->count += block.rows;
    }
}

INLINE void fetch_cache_lines(const CacheLines *lines, Index first, Index count) {
    for (Index line = first; lines && line < MIN(lines->count, first + count); line++)
        __builtin_prefetch((const void *)lines->addresses[line], 0, 2);
}

// One left block times one right block.
typedef struct {
    Packed left;
    Packed right;
    Index rows;
    Index words;
    // Room for 32 rows of 32, whatever `rows` is. They are int32 for operands of integers.
    float *sums;
    Index sums_stride;
    bool adds;  // to the sums that are there
    Ahead ahead;
    const CacheLines *destination;  // optional, and also to be fetched
} BlockProduct;

// Only these three differ between vector instructions and AMX. A thread calls the first two around its work.
void start_multiplying(void);
void stop_multiplying(void);
void multiply_block(const BlockProduct *product);

// Into fp32 `sums` that have room for whole blocks.
void multiply(Packed left, Packed right, Index depth, Matrix sums, bool adds, Ahead ahead);
// Into a matrix of any type and size.
void multiply_into(Packed left, Packed right, Index depth, Matrix result, Ahead ahead);
