// What Python calls. The library is compiled once for each instruction set, and knows nothing of models.
//
// A function returns a Status. An argument that is marked as optional may be NULL. No result depends on the number
// of threads, or on which of them did what.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

typedef int64_t Index;
typedef enum { DONE, NO_MEMORY, BAD_ARGUMENT } Status;
typedef enum { FP32, BF16, INT8, INT16, INT64 } Type;
typedef enum { NO_ACTIVATION, GELU, GELU_TANH, RELU, SILU, TANH, ROUGH_GELU } Activation;

// A tensor of two dimensions. A vector is one row. Strides count values, and the column stride must be 1, except
// that an operand of a multiplication may have a row stride of 1 instead.
typedef struct {
    char *data;
    int64_t type;
    Index rows;
    Index columns;
    Index row_stride;
    Index column_stride;
} Matrix;

// How to start work on the OpenMP runtime that PyTorch has loaded: GCC's GOMP_parallel, or else the
// __kmpc_fork_call of Intel's and LLVM's. With neither, one thread does everything.
typedef void GompParallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
typedef void KmpcForkCall(const void *location, int32_t arguments, void (*work)(int32_t *, int32_t *, void *), ...);
EXPORT void share_threads(GompParallel *gomp, KmpcForkCall *kmpc);

EXPORT bool passes_self_test(void);

// Lays out a weight [N, K] for `linear`, rounded to the type of `packed`. That has a row for every 32 of the
// weight's, and each is 32 times as long as K rounded up to 64 bytes. In integers it has 256 bytes more.
EXPORT Status pack_weight(Index threads, const Matrix *weight, const Matrix *packed);

// output = norm(residual + activation(input @ weight.T + bias) * gate). All after `output` is optional.
// `smoothing` [2, K] is a gain and a shift for each channel of the input, for a weight of integers. `norm` [2, N]
// is the gain and bias of a layer norm.
EXPORT Status linear(Index threads, const Matrix *input, const Matrix *packed, const Matrix *output,
                     const Matrix *bias, int64_t activation, const Matrix *gate, const Matrix *residual,
                     const Matrix *smoothing, const Matrix *norm, double epsilon);

// For training: output = residual + dropout(activation(input @ weight.T + bias)), multiplied in `type`. The last
// three are optional, and receive what the backward pass needs: the activation's derivative and, in integers,
// input.T as `pack_weight` would lay it out, with a gain for each row of the input.
EXPORT Status linear_forward(Index threads, const Matrix *input, const Matrix *weight, int64_t type,
                             const Matrix *output, const Matrix *bias, int64_t activation, const Matrix *residual,
                             double dropout_rate, int64_t seed, const Matrix *slopes, const Matrix *packed_input,
                             const Matrix *row_gains);
// In integers, `input` is that `packed_input`. Each of the three gradients is optional.
EXPORT Status linear_backward(Index threads, const Matrix *gradient, const Matrix *input, const Matrix *row_gains,
                              const Matrix *weight, int64_t type, const Matrix *slopes, double dropout_rate,
                              int64_t seed, const Matrix *input_gradient, const Matrix *weight_gradient,
                              const Matrix *bias_gradient);

// `bias` is optional.
EXPORT Status layer_norm(Index threads, const Matrix *input, const Matrix *output, const Matrix *gain,
                         const Matrix *bias, double epsilon);
// `bias_gradient` is optional.
EXPORT Status layer_norm_backward(Index threads, const Matrix *input, const Matrix *gradient, const Matrix *gain,
                                  double epsilon, const Matrix *input_gradient, const Matrix *gain_gradient,
                                  const Matrix *bias_gradient);

// `offsets` [2, texts + 1] says where each text's queries start, and where its keys do. A `window` of -1 is none.
// `bias` [heads, 2M + 1] is optional. With a window or a bias, a text must have a query for each key.
EXPORT Status attention(Index threads, const Matrix *query, const Matrix *key, const Matrix *value,
                        const Matrix *offsets, Index heads, Index window, const Matrix *bias, double dropout_rate,
                        int64_t seed, const Matrix *output);
// `bias_gradient` has a row for each head of each text.
EXPORT Status attention_backward(Index threads, const Matrix *query, const Matrix *key, const Matrix *value,
                                 const Matrix *offsets, Index heads, Index window, const Matrix *bias,
                                 double dropout_rate, int64_t seed, const Matrix *gradient,
                                 const Matrix *query_gradient, const Matrix *key_gradient,
                                 const Matrix *value_gradient, const Matrix *bias_gradient);

// The logits input @ weight.T + bias, multiplied in `type`, a chunk of the vocabulary at a time. For each chunk and
// each row of the input it gives the largest logit and the sum of exp(logit - largest), both [chunks, R], and those
// exponentials [chunks * R, chunk]. `target_logits` [R] receives the logit of each row's target.
EXPORT Status word_loss(Index threads, const Matrix *input, const Matrix *weight, int64_t type, const Matrix *bias,
                        const Matrix *targets, const Matrix *exponentials, const Matrix *largest,
                        const Matrix *sums, const Matrix *target_logits);
// The gradient of the logits is `exponentials * factors`, less `scale` at the targets. `factors` is [chunks, R].
// `input_gradients` [shares * R, H] receives what each equal share of the chunks adds to the input's gradient.
EXPORT Status word_loss_backward(Index threads, const Matrix *input, const Matrix *weight, int64_t type,
                                 const Matrix *targets, const Matrix *exponentials, const Matrix *factors,
                                 double scale, const Matrix *input_gradients, const Matrix *weight_gradient,
                                 const Matrix *bias_gradient);
