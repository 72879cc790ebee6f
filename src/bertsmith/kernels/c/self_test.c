// A check at load that this build computes rightly on this processor, against plain loops. It takes 2 ms.
#include "activations.h"
#include "multiply.h"

// Each size ends within a block, and within a vector.
enum { ROWS = 43, COLUMNS = 37, DEPTH = 71 };

typedef struct {
    _Alignas(CACHE_LINE) char packed[2 * BLOCK * 4 * 80];
    float input[ROWS][DEPTH];
    float weight[COLUMNS][DEPTH];
    float output[ROWS][COLUMNS];
} Example;

// Whole numbers that every type holds exactly, and whose range makes each int8 scale 1.
static void fill(Example *example) {
    for (int depth = 0; depth < DEPTH; depth++) {
        for (int row = 0; row < ROWS; row++)
            example->input[row][depth] = (row * 37 + depth * depth) % 31 - 15;
        for (int column = 0; column < COLUMNS; column++)
            example->weight[column][depth] = (column * column + depth * 29) % 31 - 15;
    }
    for (int row = 0; row < ROWS; row++) {
        example->input[row][0] = 127;
        example->input[row][DEPTH - 1] = -127;
    }
    for (int column = 0; column < COLUMNS; column++) {
        example->weight[column][DEPTH - 1] = 127;
    }
}

static bool multiplies_rightly(Example *example, Type type) {
    Matrix input = matrix_at(example->input, FP32, ROWS, DEPTH, DEPTH);
    Matrix weight = matrix_at(example->weight, FP32, COLUMNS, DEPTH, DEPTH);
    Index packed_values = packed_bytes(type, COLUMNS, DEPTH) / bytes_of(type);
    Matrix packed = matrix_at(example->packed, type, 1, packed_values, packed_values);
    Matrix output = matrix_at(memset(example->output, 0, sizeof example->output), FP32, ROWS, COLUMNS, COLUMNS);
    if (pack_weight(1, &weight, &packed) != DONE)
        return false;
    if (linear(1, &input, &packed, &output, NULL, NO_ACTIVATION, NULL, NULL, NULL, NULL, 0) != DONE)
        return false;

    // Only int16 rounds these values, each by less than 0.003.
    float tolerance = type == INT16 ? 4 : type == INT8 ? 0.1f : 0;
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
    Example *example = allocate(sizeof(Example));
    if (!example)
        return false;
    fill(example);
    bool passes = has_right_functions();
    for (Type type = FP32; type <= INT16; type++)
        passes = passes && multiplies_rightly(example, type);
    release(example);
    return passes;
}
