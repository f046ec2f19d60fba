// RMSNorm, SwiGLU and RoPE, each in one pass over its tensors. They compute in fp32, and with BF16 store in that.

#include <math.h>

#include "bf16.h"
#include "exponential.h"

#ifdef BF16
typedef Half Stored;
static inline float get(Half x) { return from_half(x); }
static inline Half put(float x) { return to_half(x); }
#else
typedef float Stored;
static inline float get(float x) { return x; }
static inline float put(float x) { return x; }
#endif

enum { LARGE = 1 << 14 };  // elements, from which threads repay their start

static inline float inverse_size(const Stored *x, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long j = 0; j < width; j++) squares += get(x[j]) * get(x[j]);
    return 1 / sqrtf(squares / width + eps);
}

void norm_forward(Stored *x, float *weight, Stored *out, long rows, long width, float eps) {
#pragma omp parallel for if (rows * width > LARGE)
    for (long at = 0; at < rows * width; at += width) {
        float inverse = inverse_size(x + at, width, eps);
#pragma omp simd
        for (long j = 0; j < width; j++) out[at + j] = put(get(x[at + j]) * inverse * weight[j]);
    }
}

// Each run of `run` rows adds its share of the weight's gradient to one row of `parts`.
void norm_backward(
    Stored *x, float *weight, Stored *grad, Stored *of_x, float *parts, long run, long rows, long width, float eps
) {
#pragma omp parallel for schedule(static, run) if (rows * width > LARGE)
    for (long row = 0; row < rows; row++) {
        long at = row * width;
        float inverse = inverse_size(x + at, width, eps), along = 0, *part = parts + row / run * width;
#pragma omp simd reduction(+ : along)
        for (long j = 0; j < width; j++) along += get(grad[at + j]) * weight[j] * (get(x[at + j]) * inverse);
        along /= width;
#pragma omp simd
        for (long j = 0; j < width; j++) {
            float unit = get(x[at + j]) * inverse, outer = get(grad[at + j]);
            of_x[at + j] = put((outer * weight[j] - unit * along) * inverse);
            part[j] += outer * unit;
        }
    }
}

void swiglu_forward(Stored *gate, Stored *up, Stored *out, long count) {
#pragma omp parallel for simd if (parallel : count > LARGE)
    for (long j = 0; j < count; j++) out[j] = put(get(gate[j]) / (1 + exponential(-get(gate[j]))) * get(up[j]));
}

void swiglu_backward(Stored *gate, Stored *up, Stored *grad, Stored *of_gate, Stored *of_up, long count) {
#pragma omp parallel for simd if (parallel : count > LARGE)
    for (long j = 0; j < count; j++) {
        float g = get(gate[j]), outer = get(grad[j]), share = 1 / (1 + exponential(-g));
        of_gate[j] = put(outer * get(up[j]) * share * (1 + g * (1 - share)));
        of_up[j] = put(outer * g * share);
    }
}

// The tables are [tokens, 2 x half]. The rest of a head stays.
void rotate(Stored *x, float *cos, float *sin, Stored *out, long tokens, long heads, long size, long half, float sign) {
#pragma omp parallel for collapse(2) if (tokens * heads * size > LARGE)
    for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) {
            long at = (token * heads + head) * size, angles = token * 2 * half;
#pragma omp simd
            for (long j = 0; j < half; j++) {
                float a = get(x[at + j]), b = get(x[at + half + j]), c = cos[angles + j], s = sign * sin[angles + j];
                out[at + j] = put(a * c - b * s);
                out[at + half + j] = put(b * c + a * s);
            }
            for (long j = 2 * half; j < size; j++) out[at + j] = x[at + j];
        }
}
