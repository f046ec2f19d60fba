// RMSNorm, SwiGLU and RoPE, each in one pass over its tensors. They compute in fp32. Tensors are stored in bf16 if BF16
// is defined, and otherwise in fp32.

#include <math.h>

#include "bf16.h"
#include "exponential.h"

#ifdef BF16
typedef Bf16 Stored;
static inline float load(Bf16 x) { return from_bf16(x); }
static inline Bf16 store(float x) { return to_bf16(x); }
#else
typedef float Stored;
static inline float load(float x) { return x; }
static inline float store(float x) { return x; }
#endif

enum { LARGE = 1 << 14 };  // with fewer elements, starting threads costs more than it saves

static inline float inverse_rms(const Stored *x, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long j = 0; j < width; j++) squares += load(x[j]) * load(x[j]);
    return 1 / sqrtf(squares / width + eps);
}

void norm_forward(Stored *x, float *weight, Stored *out, long rows, long width, float eps) {
#pragma omp parallel for if (rows * width > LARGE)
    for (long at = 0; at < rows * width; at += width) {
        float inverse = inverse_rms(x + at, width, eps);
#pragma omp simd
        for (long j = 0; j < width; j++) out[at + j] = store(load(x[at + j]) * inverse * weight[j]);
    }
}

// Each run of `run` rows adds its share of the weight's gradient to one row of `partial_sums`.
void norm_backward(
    Stored *x, float *weight, Stored *grad, Stored *grad_x, float *partial_sums,
    long run, long rows, long width, float eps
) {
#pragma omp parallel for schedule(static, run) if (rows * width > LARGE)
    for (long row = 0; row < rows; row++) {
        long at = row * width;
        float inverse = inverse_rms(x + at, width, eps), projection = 0;
        float *part = partial_sums + row / run * width;
#pragma omp simd reduction(+ : projection)
        for (long j = 0; j < width; j++) projection += load(grad[at + j]) * weight[j] * (load(x[at + j]) * inverse);
        projection /= width;
#pragma omp simd
        for (long j = 0; j < width; j++) {
            float normed = load(x[at + j]) * inverse, grad_out = load(grad[at + j]);
            grad_x[at + j] = store((grad_out * weight[j] - normed * projection) * inverse);
            part[j] += grad_out * normed;
        }
    }
}

void swiglu_forward(Stored *gate, Stored *up, Stored *out, long count) {
#pragma omp parallel for simd if (parallel : count > LARGE)
    for (long j = 0; j < count; j++) out[j] = store(load(gate[j]) / (1 + exponential(-load(gate[j]))) * load(up[j]));
}

void swiglu_backward(Stored *gate, Stored *up, Stored *grad, Stored *grad_gate, Stored *grad_up, long count) {
#pragma omp parallel for simd if (parallel : count > LARGE)
    for (long j = 0; j < count; j++) {
        float g = load(gate[j]), grad_out = load(grad[j]), sigmoid = 1 / (1 + exponential(-g));
        grad_gate[j] = store(grad_out * load(up[j]) * sigmoid * (1 + g * (1 - sigmoid)));
        grad_up[j] = store(grad_out * g * sigmoid);
    }
}

// RoPE. `cos` and `sin` are [tokens, 2 x half]. A head's other dimensions are copied unchanged.
void rotate(Stored *x, float *cos, float *sin, Stored *out, long tokens, long heads, long size, long half, float sign) {
#pragma omp parallel for collapse(2) if (tokens * heads * size > LARGE)
    for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) {
            long at = (token * heads + head) * size, angles = token * 2 * half;
#pragma omp simd
            for (long j = 0; j < half; j++) {
                float a = load(x[at + j]), b = load(x[at + half + j]), c = cos[angles + j], s = sign * sin[angles + j];
                out[at + j] = store(a * c - b * s);
                out[at + half + j] = store(b * c + a * s);
            }
            for (long j = 2 * half; j < size; j++) out[at + j] = x[at + j];
        }
}
