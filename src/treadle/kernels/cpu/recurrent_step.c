// One token of a recurrence, for each slot of a sampler. All tensors are dense fp32.
// A head's state is updated in place, and comes from memory only once.

enum { LARGE = 1 << 14 };  // with fewer elements, starting threads costs more than it saves

// The gated delta rule. `state` is [heads, keys, values], where `heads` counts those of all slots. Each query and key
// serves `group` heads.
void delta_rule(
    float *state, float *query, float *key, float *value, float *decay, float *beta, float *out,
    long heads, long group, long keys, long values
) {
#pragma omp parallel for if (heads * keys * values > LARGE)
    for (long head = 0; head < heads; head++) {
        float *restrict s = state + head * keys * values, *restrict y = out + head * values;
        const float *q = query + head / group * keys, *k = key + head / group * keys, *d = decay + head * keys;
        float change[values];
        for (long j = 0; j < values; j++) change[j] = value[head * values + j];
        for (long i = 0; i < keys; i++) {
            float weight = k[i] * d[i];
#pragma omp simd
            for (long j = 0; j < values; j++) change[j] -= weight * s[i * values + j];
        }
        for (long j = 0; j < values; j++) {
            change[j] *= beta[head];
            y[j] = 0;
        }
        for (long i = 0; i < keys; i++) {
            float kept = d[i], written = k[i], read = q[i];
            // This loop finds its state in the cache, so the next head's can come from memory meanwhile.
            for (long j = 0; j < values; j += 16) __builtin_prefetch(s + (keys + i) * values + j, 1, 2);
#pragma omp simd
            for (long j = 0; j < values; j++) {
                s[i * values + j] = kept * s[i * values + j] + written * change[j];
                y[j] += read * s[i * values + j];
            }
        }
    }
}

// Mamba-2's recurrence. `state` is [heads, values, keys], and a head has one decay.
void state_space(
    float *state, float *query, float *key, float *value, float *decay, float *out,
    long heads, long group, long keys, long values
) {
#pragma omp parallel for if (heads * keys * values > LARGE)
    for (long head = 0; head < heads; head++) {
        const float *q = query + head / group * keys, *k = key + head / group * keys;
        for (long row = head * values; row < (head + 1) * values; row++) {
            float *restrict s = state + row * keys, kept = decay[head], written = value[row], sum = 0;
            for (long i = 0; i < keys; i += 16) __builtin_prefetch(s + 1024 + i, 1, 2);
#pragma omp simd reduction(+ : sum)
            for (long i = 0; i < keys; i++) {
                s[i] = kept * s[i] + written * k[i];
                sum += q[i] * s[i];
            }
            out[row] = sum;
        }
    }
}
