// Matrix multiplication: sums [M, N] = left [M, K] @ right [N, K].T. K is the depth, and M and N count lines.
//
// Both operands are first packed, in blocks of 32 lines. Along the depth, values are grouped into words (vector.h),
// and words into steps of 16, with zeros after the last. Within a step,
//   - a left block is [32 lines][16 words], and
//   - a right block is [16 words][32 lines].
// That is what AMX's tiles read, and it suits the vector instructions too. A word of bf16 holds two successive
// values, and a word of integers holds values that are 16 apart. A block of integers starts with its `Scaling`.
#pragma once

#include "matrix.h"
#include "threads.h"

enum { BLOCK = 32, STEP = 16, CACHE_LINE = 64 };
// Deeper sums could overflow.
enum { DEEPEST_INT8 = 65536 };
typedef enum { LEFT, RIGHT } Side;

// For integers: a value is (code - zero) * scale, where only a left operand in int8 has a zero that is not 0.
typedef struct {
    float scales[BLOCK];
    float offsets[BLOCK];  // a left line's zero, or the sum of a right line's codes
} Scaling;

typedef struct {
    Scaling *scaling;
    uint32_t *data;
    Type type;
    Index block_stride;  // in words
} Packed;

// Without VNNI, x86 sums int8 products twice as fast in 16 bits as in 32. Such a sum takes half a step, for which
// quantize.c keeps the codes small enough.
INLINE bool has_narrow_sums(Type type) {
#ifdef WITH_AMX
    (void)type;
    return false;
#else
    return type == INT8 && SUMS_INT8_IN_HALVES;
#endif
}

INLINE Index values_in_word(Type type) {
    return type == FP32 ? 1 : type == INT8 ? 4 : 2;
}

// With no real division.
INLINE Index words_for(Type type, Index depth) {
    if (is_quantized(type))
        return STEP * (type == INT8 ? divide_up(depth, 4 * STEP) : divide_up(depth, 2 * STEP));
    return type == FP32 ? depth : divide_up(depth, 2);
}

INLINE Index scaling_words(Type type) {
    return is_quantized(type) ? sizeof(Scaling) / 4 : 0;
}

INLINE Index block_words(Type type, Index depth) {
    return scaling_words(type) + BLOCK * round_up(words_for(type, depth), STEP);
}

INLINE Packed packed_at(void *memory, Type type, Index depth) {
    return (Packed){memory, (uint32_t *)memory + scaling_words(type), type, block_words(type, depth)};
}

INLINE Index packed_bytes(Type type, Index lines, Index depth) {
    return divide_up(lines, BLOCK) * block_words(type, depth) * 4;
}

INLINE bool holds_packed(const Matrix *matrix, Index lines, Index depth) {
    bool is_contiguous = matrix->column_stride == 1 && matrix->row_stride == matrix->columns;
    Index bytes = matrix->rows * matrix->columns * bytes_of(matrix->type);
    return is_contiguous && bytes == packed_bytes(matrix->type, lines, depth);
}

// The rest of an operand, from the start of a block and of a step.
INLINE Packed packed_from(Packed packed, Index line, Index depth) {
    packed.scaling = (Scaling *)((uint32_t *)packed.scaling + line / BLOCK * packed.block_stride);
    packed.data += line / BLOCK * packed.block_stride + words_for(packed.type, depth) * BLOCK;
    return packed;
}

// Before it is rounded to an integer, a value is multiplied by the gain of its depth, and the shift is added. Both
// are optional. A transposed source takes no shifts.
typedef struct {
    const float *gains;
    const float *shifts;
} Smoothing;

// `source` is [lines, depth], in floats. They are rounded to the type of `packed`.
void pack(Matrix source, Side side, Packed packed);
void quantize(Matrix source, Smoothing smoothing, Side side, Packed packed);

// `gains` are optional, and only integers use them.
INLINE void pack_smoothed(Matrix source, const float *gains, Side side, Packed packed) {
    if (is_quantized(packed.type))
        quantize(source, (Smoothing){gains, NULL}, side, packed);
    else
        pack(source, side, packed);
}

// Likewise, for a right operand.
Status pack_on_threads(Index threads, Matrix source, const float *gains, Packed packed);

// Gains that even out a matrix, and their inverses for the operand that it is multiplied by.
typedef struct {
    float *down;
    float *up;
} Gains;

INLINE Gains gains_at(float *memory, Index count) {
    return (Gains){memory, memory + count};
}

Status find_gains(Index threads, const Matrix *values, Gains of_rows, Gains of_columns);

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

// Of LANES lines of a right block.
typedef struct {
    Floats scales;
    Floats code_sums;
} RightScaling;

INLINE RightScaling right_scaling(Packed right, Index line) {
    return (RightScaling){load(right.scaling->scales + line), load(right.scaling->offsets + line)};
}

// From the int32 sums of one row of a block to floats.
INLINE Floats dequantize(Floats sums, const Scaling *left, Index row, RightScaling right) {
    Floats values = __builtin_convertvector((Ints)sums, Floats);
    if (!has_narrow_sums(INT8))
        values -= left->offsets[row] * right.code_sums;
    return values * (left->scales[row] * right.scales);
}

// Only these three differ between vector instructions and AMX. A thread calls the first two around its work.
void start_multiplying(void);
void stop_multiplying(void);
void multiply_block(const BlockProduct *product);

// Into fp32 `sums` that have room for whole blocks.
void multiply(Packed left, Packed right, Index depth, Matrix sums, bool adds, Ahead ahead);
// Into a matrix of any type and size.
void multiply_into(Packed left, Packed right, Index depth, Matrix result, Ahead ahead);
