// From floats to int8, with a scale for each token, so that no text's result depends on another's.
#include "linear.h"

void quantize(Matrix input, const Matrix *scaling, Matrix codes, TokenScale *scales, float *buffer) {
    Row gains = row_of(scaling, 0);
    Row shifts = row_of(scaling, 1);
    for (Index row = 0; row < input.rows; row++) {
        Row values = row_of(&input, row);
        // The range takes in zero, which most outputs of an activation are close to.
        Floats highest = all(0);
        Floats lowest = all(0);
        for (Index column = 0; column < input.columns; column += LANES) {
            Floats scaled = read_at(values, column) * read_at(gains, column) + read_at(shifts, column);
            store(buffer + column, scaled);
            highest = larger(scaled, highest);
            lowest = smaller(scaled, lowest);
        }

        float below = largest_lane(-lowest);
        // One code is spare, because the zero is rounded.
        float scale = MAX((largest_lane(highest) + below) / 254, 1e-30f);
        float gain = 1 / scale;
        float zero = (below * gain + 0.5f + ROUNDER) - ROUNDER + LOWEST_INPUT_CODE;
        scales[row] = (TokenScale){scale, zero};

        char *row_codes = address(&codes, row, 0);
        for (Index column = 0; column < input.columns; column += LANES)
            store_lowest_bytes(row_codes + column, (Words)(load(buffer + column) * gain + (zero + ROUNDER)));
    }
}
