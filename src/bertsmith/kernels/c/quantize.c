// From floats to int8 or int16, with a scale for each token, so that no text's result depends on another's.
#include "linear.h"

// Where a code goes, among those of a row that starts at `codes`. What follows the last is left as it is, because
// the weight has zeros there.
INLINE char *place_of(char *codes, Type type, size_t column) {
    size_t byte = column * bytes_of(type);
    return codes + byte / (4 * STEP) * (4 * STEP * BLOCK) + byte % (4 * STEP);
}

typedef struct {
    Floats lowest;
    Floats highest;
} Range;

// Scales one vector of a row into `buffer`, and widens the range by it. `count` is how many values it has.
INLINE void scale_vector(Row values, const Matrix *scaling, Index column, Index count, float *buffer,
                         Range *range) {
    Floats gains = load_values((char *)(fp32_row(scaling, 0) + column), FP32, 0, count);
    Floats shifts = load_values((char *)(fp32_row(scaling, 1) + column), FP32, 0, count);
    Floats scaled =
        load_values(values.data + column * bytes_of(values.type), values.type, 0, count) * gains + shifts;
    store(buffer + column, scaled);
    range->lowest = smaller(scaled, range->lowest);
    range->highest = larger(scaled, range->highest);
}

// The range takes in zero, which most outputs of an activation are close to.
INLINE Range scale_row(Row values, Type type, Matrix scaling, float *buffer) {
    values.type = type;
    Range range = {all(0), all(0)};
    Index column = 0;
    for (; column + LANES <= values.count; column += LANES)
        scale_vector(values, &scaling, column, LANES, buffer, &range);
    if (column < values.count)
        scale_vector(values, &scaling, column, values.count - column, buffer, &range);
    return range;
}

static TokenScale row_to_int8(Row values, Matrix scaling, char *codes, float *buffer) {
    Range range =
        values.type == BF16 ? scale_row(values, BF16, scaling, buffer) : scale_row(values, FP32, scaling, buffer);
    float below = largest_lane(-range.lowest);
    // One code is spare, because the zero is rounded.
    float scale = MAX((largest_lane(range.highest) + below) / 254, 1e-30f);
    float gain = 1 / scale;
    float zero = (below * gain + 0.5f + ROUNDER) - ROUNDER + LOWEST_INPUT_CODE;
    for (Index column = 0; column < values.count; column += LANES)
        store_lowest_bytes(place_of(codes, INT8, column), (Words)(load(buffer + column) * gain + (zero + ROUNDER)));
    return (TokenScale){scale, zero};
}

// A sum of products is at most the product of the two vectors' lengths. With 32,768 for a weight's, this one keeps
// it within int32, and leaves room for rounding.
#define LONGEST_INT16_INPUT 64000

INLINE TokenScale row_to_int16(Row values, Type type, char *codes) {
    values.type = type;
    Floats squares = all(0);
    Floats largest_square = all(0);
    for (Index column = 0; column < values.count; column += LANES) {
        Floats value = read_at(values, column);
        squares += value * value;
        largest_square = larger(value * value, largest_square);
    }
    float for_each_value = __builtin_sqrtf(largest_lane(largest_square)) / INT16_MAX;
    float for_the_sum = __builtin_sqrtf(sum_of_lanes(squares)) / LONGEST_INT16_INPUT;
    // The floor is for values whose squares vanish. In this order, a NaN is kept.
    float scale = MAX(1e-20f, MAX(for_each_value, for_the_sum));
    float gain = 1 / scale;
    for (Index column = 0; column < values.count; column += LANES)
        store_lowest_halves(place_of(codes, INT16, column), (Words)(read_at(values, column) * gain + ROUNDER));
    return (TokenScale){scale, 0};
}

void quantize(Matrix input, const Matrix *scaling, Packed codes, TokenScale *scales, float *buffer) {
    for (Index row = 0; row < input.rows; row++) {
        Row values = row_of(&input, row);
        char *row_codes = (char *)(packed_from(codes, row, 0).data + row % BLOCK * STEP);
        if (codes.type == INT8)
            scales[row] = row_to_int8(values, *scaling, row_codes, buffer);
        else if (input.type == BF16)
            scales[row] = row_to_int16(values, BF16, row_codes);
        else
            scales[row] = row_to_int16(values, FP32, row_codes);
    }
}
