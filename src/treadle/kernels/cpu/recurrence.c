// The recurrence of kernels/recurrence.py, token by token. A head's state comes from memory once, and then stays in the
// cache. All tensors are dense fp32. VALUES, the value size, is a constant, so that a row's sums stay in registers.

enum { LARGE = 1 << 14 };  // with fewer elements, starting threads costs more than it saves

// Advance one head's state, [keys, VALUES], by one token. The decays of its rows are `decay_stride` apart.
static inline void advance(
    float *restrict state, const float *query, const float *key, const float *value, const float *decay,
    const float *beta, float *restrict out, long keys, long decay_stride, int is_last
) {
    float change[VALUES], sums[VALUES];
    for (long j = 0; j < VALUES; j++) {
        change[j] = value[j];
        sums[j] = 0;
    }
    if (beta) {
        for (long i = 0; i < keys; i++) {
            float weight = key[i] * decay[i * decay_stride];
            for (long j = 0; j < VALUES; j++) change[j] -= weight * state[i * VALUES + j];
        }
        for (long j = 0; j < VALUES; j++) change[j] *= *beta;
    }
    for (long i = 0; i < keys; i++) {
        float *row = state + i * VALUES, kept = decay[i * decay_stride], written = key[i], read = query[i];
        if (is_last)  // the next head's state follows this one
            for (long j = 0; j < VALUES; j += 16) __builtin_prefetch(row + keys * VALUES + j, 1, 2);
        for (long j = 0; j < VALUES; j++) {
            row[j] = kept * row[j] + written * change[j];
            sums[j] += read * row[j];
        }
    }
    for (long j = 0; j < VALUES; j++) out[j] = sums[j];
}

// Each query and key serves `group` heads. A head has `decays` decays: 1, or `keys`. `beta` may be null.
void recurrence(
    float *states, float *query, float *key, float *value, float *decay, float *beta, float *out, int *bounds,
    long sequences, long heads, long group, long keys, long decays
) {
#pragma omp parallel for collapse(2) schedule(dynamic, 4) if (bounds[sequences] * heads * keys * VALUES > LARGE)
    for (long sequence = 0; sequence < sequences; sequence++)
        for (long head = 0; head < heads; head++)
            for (long token = bounds[sequence]; token < bounds[sequence + 1]; token++) {
                long at = token * heads + head;
                advance(
                    states + (sequence * heads + head) * keys * VALUES, query + at / group * keys,
                    key + at / group * keys, value + at * VALUES, decay + at * decays, beta ? beta + at : 0,
                    out + at * VALUES, keys, decays > 1, token + 1 == bounds[sequence + 1]
                );
            }
}
