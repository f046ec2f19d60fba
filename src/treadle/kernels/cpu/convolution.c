// The short causal convolution of each channel, on rows of [tokens, channels], with an optional SiLU.
//
// `taps` is [width, channels], and tap i multiplies the token i places back. `earlier[t]` counts the tokens before t in
// its own sample, and no tap reaches further than that.

#include <string.h>

#include "exponential.h"

static inline void convolve_token(
    float *out, const float *x, long stride, const float *taps, const float *bias, long channels, long used
) {
    memcpy(out, bias, 4 * channels);
    for (long i = 0; i < used; i++)
#pragma omp simd
        for (long j = 0; j < channels; j++) out[j] += taps[i * channels + j] * x[j - i * stride];
}

static inline long taps_used(long earlier, long width) { return earlier < width ? earlier + 1 : width; }

void convolution_forward(
    float *x, float *taps, float *bias, long *earlier, float *output,
    long tokens, long stride, long channels, long width, long silu
) {
#pragma omp parallel for
    for (long t = 0; t < tokens; t++) {
        float *out = output + t * channels;
        convolve_token(out, x + t * stride, stride, taps, bias, channels, taps_used(earlier[t], width));
        if (!silu) continue;
#pragma omp simd
        for (long j = 0; j < channels; j++) out[j] /= 1 + exponential(-out[j]);
    }
}

// Each run of `run` tokens adds its share of the gradients of the taps and then the bias to one [width + 1, channels]
// of `partial_sums`.
void convolution_backward(
    float *x, float *taps, float *bias, long *earlier, float *grad_output, float *grad_x, float *partial_sums,
    long run, long tokens, long stride, long channels, long width, long silu
) {
#pragma omp parallel for
    for (long start = 0; start < tokens; start += run) {
        long end = start + run < tokens ? start + run : tokens;
        float *sums = partial_sums + start / run * (width + 1) * channels, grad[channels];
        memset(grad_x + start * channels, 0, 4 * (end - start) * channels);
        // The tokens just past the run add to the gradient of its last ones.
        for (long t = start; t < end + width - 1 && t < tokens; t++) {
            long used = taps_used(earlier[t], width);
            const float *given = grad_output + t * channels;
            if (silu) {
                convolve_token(grad, x + t * stride, stride, taps, bias, channels, used);
#pragma omp simd
                for (long j = 0; j < channels; j++) {
                    float sigmoid = 1 / (1 + exponential(-grad[j]));
                    grad[j] = given[j] * sigmoid * (1 + grad[j] * (1 - sigmoid));
                }
            } else memcpy(grad, given, 4 * channels);
            for (long i = 0; i < used; i++) {
                if (t - i < start || t - i >= end) continue;
#pragma omp simd
                for (long j = 0; j < channels; j++) {
                    grad_x[(t - i) * channels + j] += grad[j] * taps[i * channels + j];
                    sums[i * channels + j] += grad[j] * x[(t - i) * stride + j];
                }
            }
            if (t >= end) continue;
#pragma omp simd
            for (long j = 0; j < channels; j++) sums[width * channels + j] += grad[j];
        }
    }
}
