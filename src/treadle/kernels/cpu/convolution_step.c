// One token of a short convolution, for each slot of a sampler. All tensors are dense fp32. Its WIDTH is a constant,
// so that the compiler can turn the loop over channels into vector code.

enum { LARGE = 1 << 14 };  // with fewer elements, starting threads costs more than it saves

// `window` is [slots, channels, WIDTH] and has the latest inputs, the newest last.
void convolution(float *window, float *x, float *weight, float *out, long slots, long channels) {
#pragma omp parallel for if (slots * channels > LARGE)
    for (long slot = 0; slot < slots; slot++)
#pragma omp simd
        for (long channel = 0; channel < channels; channel++) {
            long at = slot * channels + channel;
            float sum = 0;
#pragma GCC unroll 16
            for (long i = 0; i < WIDTH; i++) {
                float input = i + 1 < WIDTH ? window[at * WIDTH + i + 1] : x[at];
                window[at * WIDTH + i] = input;
                sum += input * weight[channel * WIDTH + i];
            }
            out[at] = sum;
        }
}
