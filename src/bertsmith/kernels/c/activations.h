// The activation functions, each with its derivative. An unused derivative is never computed.
#pragma once

#include "vector.h"

typedef struct {
    Floats value;
    Floats slope;
} Activated;

INLINE Floats sigmoid(Floats x) {
    return 1 / (1 + power_of_2(smaller(all(126), x * -LOG2_E)));
}

// x times the normal distribution function, by formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
INLINE Activated gelu(Floats x) {
    Floats density = 0.39894228f * power_of_2(x * x * (-LOG2_E / 2));
    Floats t = 1 / (1 + 0.2316419f * larger(x, -x));
    Floats series = all(1.330274429f);
    series = series * t - 1.821255978f;
    series = series * t + 1.781477937f;
    series = series * t - 0.356563782f;
    series = series * t + 0.319381530f;
    Floats tail = density * series * t;
    Floats below = where(x > 0, 1 - tail, tail);
    return (Activated){x * below, below + x * density};
}

// For low precision, in a third of the time: minimax polynomials from -4 to 4, where they reach 0 and 1. The value
// is within 2e-4, and the slope within 6e-4.
INLINE Activated rough_gelu(Floats x) {
    x = larger(all(-4), x);
    Floats bounded = smaller(all(4), x);
    Floats square = bounded * bounded;
    Floats below = all(2.25884481e-8f);
    below = below * square - 1.58883968e-6f;
    below = below * square + 4.77641410e-5f;
    below = below * square - 8.12189981e-4f;
    below = below * square + 8.76370331e-3f;
    below = below * square - 6.45544396e-2f;
    below = below * square + 3.97870286e-1f;
    Floats slope = all(-1.06685412e-8f);
    slope = slope * square + 8.75514855e-7f;
    slope = slope * square - 3.05531315e-5f;
    slope = slope * square + 5.94325085e-4f;
    slope = slope * square - 7.10379220e-3f;
    slope = slope * square + 5.40664775e-2f;
    slope = slope * square - 2.59495080e-1f;
    slope = slope * square + 7.95740382e-1f;
    return (Activated){x * (below * bounded + 0.5f), slope * bounded + 0.5f};
}

// 1 + tanh(u) is twice sigmoid(2u).
INLINE Activated gelu_tanh(Floats x) {
    const float linear_term = 1.59576912f;
    const float cubic_term = 1.59576912f * 0.044715f;
    Floats gate = sigmoid(x * (linear_term + cubic_term * x * x));
    return (Activated){x * gate, gate + x * gate * (1 - gate) * (linear_term + 3 * cubic_term * x * x)};
}

INLINE Activated relu(Floats x) {
    return (Activated){larger(all(0), x), where(x > 0, all(1), all(0))};
}

INLINE Activated silu(Floats x) {
    Floats gate = sigmoid(x);
    return (Activated){x * gate, gate + x * gate * (1 - gate)};
}

// Near zero the series is used, because there the subtraction would lose most digits.
INLINE Activated hyperbolic_tangent(Floats x) {
    Floats square = x * x;
    Floats series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
    Floats value = where(square < 0.04f, series, 2 * sigmoid(2 * x) - 1);
    return (Activated){value, 1 - value * value};
}

INLINE Activated activate(Activation activation, Floats x) {
    switch (activation) {
    case GELU:
        return gelu(x);
    case ROUGH_GELU:
        return rough_gelu(x);
    case GELU_TANH:
        return gelu_tanh(x);
    case RELU:
        return relu(x);
    case SILU:
        return silu(x);
    case TANH:
        return hyperbolic_tangent(x);
    default:
        return (Activated){x, all(1)};
    }
}
