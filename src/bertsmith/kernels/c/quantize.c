// From floats to int8, with a scale for each token, so that no text's result depends on another's.
#include "linear.h"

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

void quantize(Matrix input, const Matrix *scaling, Matrix codes, TokenScale *scales, float *buffer) {
    Index columns = input.columns;
    for (Index row = 0; row < input.rows; row++) {
        Row values = row_of(&input, row);
        Range range = input.type == BF16 ? scale_row(values, BF16, *scaling, buffer)
                                         : scale_row(values, FP32, *scaling, buffer);
        float below = largest_lane(-range.lowest);
        // One code is spare, because the zero is rounded.
        float scale = MAX((largest_lane(range.highest) + below) / 254, 1e-30f);
        float gain = 1 / scale;
        float zero = (below * gain + 0.5f + ROUNDER) - ROUNDER + LOWEST_INPUT_CODE;
        scales[row] = (TokenScale){scale, zero};

        char *row_codes = address(&codes, row, 0);
        for (Index column = 0; column < columns; column += LANES)
            store_lowest_bytes(row_codes + column, (Words)(load(buffer + column) * gain + (zero + ROUNDER)));
    }
}
