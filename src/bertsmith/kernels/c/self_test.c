// A check at load that this build computes rightly on this processor, against plain loops. It takes 2 ms.
#include <stdlib.h>

#include "activations.h"
#include "multiply.h"

// Each size ends within a block, and within a vector.
enum { ROWS = 43, COLUMNS = 37, DEPTH = 71 };

typedef struct {
    _Alignas(CACHE_LINE) char packed[2 * BLOCK * 4 * 80];
    float input[ROWS][DEPTH];
    float weight[COLUMNS][DEPTH];
    int8_t codes[COLUMNS][DEPTH];
    int16_t wide_codes[COLUMNS][DEPTH];
    float input_scaling[2][DEPTH];
    float weight_scaling[2][COLUMNS];
    float output[ROWS][COLUMNS];
} Example;

// Whole numbers that every type holds exactly. Each row spans 254, so its int8 scale is 1.
static void fill(Example *example) {
    memset(example, 0, sizeof *example);
    for (int depth = 0; depth < DEPTH; depth++) {
        example->input_scaling[0][depth] = 1;
        for (int row = 0; row < ROWS; row++)
            example->input[row][depth] = depth < 2 ? 254 * depth - 100 : (row * 37 + depth * depth) % 255 - 100;
        for (int column = 0; column < COLUMNS; column++) {
            int code = (column * column + depth * 29) % (LARGEST_INT8_PAIR + 1) - LARGEST_INT8_PAIR / 2;
            example->weight[column][depth] = code;
            example->codes[column][depth] = code;
            example->wide_codes[column][depth] = code;
            example->weight_scaling[0][column] = 1;
            example->weight_scaling[1][column] += code;
        }
    }
}

static bool multiplies_rightly(Example *example, Type type) {
    Matrix input = matrix_at(example->input, FP32, ROWS, DEPTH, DEPTH);
    Matrix weight = matrix_at(example->weight, FP32, COLUMNS, DEPTH, DEPTH);
    if (is_quantized(type))
        weight =
            matrix_at(type == INT8 ? (void *)example->codes : example->wide_codes, type, COLUMNS, DEPTH, DEPTH);
    Index packed_values = packed_bytes(type, COLUMNS, DEPTH) / bytes_of(type);
    Matrix packed = matrix_at(example->packed, type, 1, packed_values, packed_values);
    Matrix input_scaling = matrix_at(example->input_scaling, FP32, 2, DEPTH, DEPTH);
    Matrix weight_scaling = matrix_at(example->weight_scaling, FP32, 2, COLUMNS, COLUMNS);
    Matrix output = matrix_at(memset(example->output, 0, sizeof example->output), FP32, ROWS, COLUMNS, COLUMNS);
    if (pack_weight(1, &weight, &packed) != DONE)
        return false;
    if (linear(1, &input, &packed, &output, NULL, NO_ACTIVATION, NULL, NULL, &input_scaling, &weight_scaling, NULL,
               0, 0, NULL, 0))
        return false;

    // Only int16 rounds these inputs, each by less than 0.02.
    float tolerance = type == INT16 ? 0.02f * DEPTH * 127 : 0;
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            float sum = 0;
            for (int depth = 0; depth < DEPTH; depth++)
                sum += example->input[row][depth] * example->weight[column][depth];
            if (!(__builtin_fabsf(sum - example->output[row][column]) <= tolerance))
                return false;
        }
    }
    return true;
}

static bool is_near(float found, float expected) {
    return found > expected - 1e-5f && found < expected + 1e-5f;
}

static bool has_right_functions(void) {
    volatile float one = 1;  // so that the processor does the arithmetic, and not the compiler
    Floats numbers = __builtin_convertvector(lane_numbers(), Floats) * one;
    return is_near(gelu(all(one)).value[0], 0.8413447f) && is_near(power_of_2(all(-one / 2))[0], 0.7071068f) &&
           is_near(sum_of_lanes(numbers), LANES * (LANES - 1) / 2) && is_near(largest_lane(numbers), LANES - 1);
}

bool passes_self_test(void) {
    Example *example = aligned_alloc(CACHE_LINE, sizeof(Example));
    if (!example)
        return false;
    fill(example);
    bool passes = has_right_functions();
    for (Type type = FP32; type <= INT16; type++)
        passes = passes && multiplies_rightly(example, type);
    free(example);
    return passes;
}
