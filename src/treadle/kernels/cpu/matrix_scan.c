// The scan of a matrix state S, [keys, values], for each head. It is the gated delta rule, or Mamba-2's scan:
//
//     S <- decay S;  u = beta (value - S^T key);  S <- S + key u^T;  output = S^T query + skip value
//
// Mamba-2 leaves out the term S^T key. The tokens go one by one over a strip of the state's columns, which stays in the
// L1 cache. Every sum runs down a column, so where a gradient needs sums along rows, the state is transposed first.

#include <stdlib.h>

#include "blocks.h"
#include "tile.h"

enum { VECTORS = 4, STRIP = VECTORS * LANES };

typedef struct {
    long heads, groups;  // neighbouring heads share one group's queries and keys
    long keys, values;   // the size of each
    long decays;         // of each head: 1, or one for each key
    long corrects;       // whether the term S^T key is there
    long unit;           // the heads of one task, all in one group
    long query_stride, key_stride, value_stride;  // between tokens
} Sizes;

typedef struct {
    float *query, *key, *value, *decay, *beta, *skip;
    float *errors;  // value - S^T key, which the forward pass saves if `corrects`
    float *states;  // [saved blocks, heads, keys x padded values], in strips
} Inputs;

static inline long padded(long size) { return ceil_div(size, STRIP) * STRIP; }
static inline float *zeros(long count) { return memset(aligned_alloc(64, 4 * padded(count)), 0, 4 * count); }
long padded_size(long size) { return padded(size); }

static inline float dot(const float *x, const float *y, long size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long i = 0; i < size; i++) sum += x[i] * y[i];
    return sum;
}

#define EACH_VECTOR _Pragma("GCC unroll 4") for (long j = 0; j < VECTORS; j++)
#define INLINE static inline __attribute__((always_inline))

// out = strip^T weights
INLINE void read_strip(const float *strip, long rows, const float *weights, float *out) {
    const Vector *row = (const Vector *)strip;
    Vector even[VECTORS] = {}, odd[VECTORS] = {};
    for (long i = 0; i + 1 < rows; i += 2, row += 2 * VECTORS) {
        EACH_VECTOR even[j] += weights[i] * row[j];
        EACH_VECTOR odd[j] += weights[i + 1] * row[VECTORS + j];
    }
    if (rows % 2) EACH_VECTOR even[j] += weights[rows - 1] * row[j];
    EACH_VECTOR((Vector *)out)[j] = even[j] + odd[j];
}

// A vector with a number for each row of a strip, and one with a number for each column. Either pair may be absent.
typedef struct { const float *rows; float *columns; } Pair;

// One token's pass over a strip. The decay is by rows, or by columns if `transposed`:
//     read.columns = strip^T read.rows, for each read;  strip <- decay strip + add.rows add.columns^T, for each add
INLINE void sweep(
    float *strip, long rows, const float *decay, bool transposed, int reads, const Pair *read, int adds, const Pair *add
) {
    Vector *row = (Vector *)strip, sums[2][VECTORS] = {}, added[2][VECTORS], decays[VECTORS];
    for (int n = 0; n < adds; n++) EACH_VECTOR added[n][j] = ((Vector *)add[n].columns)[j];
    if (transposed) EACH_VECTOR decays[j] = ((const Vector *)decay)[j];
    for (long i = 0; i < rows; i++, row += VECTORS) {
        Vector x[VECTORS];
        EACH_VECTOR x[j] = row[j];
        for (int n = 0; n < reads; n++) EACH_VECTOR sums[n][j] += read[n].rows[i] * x[j];
        EACH_VECTOR x[j] = transposed ? decays[j] * x[j] : decay[i] * x[j];
        for (int n = 0; n < adds; n++) EACH_VECTOR x[j] += add[n].rows[i] * added[n][j];
        EACH_VECTOR row[j] = x[j];
    }
    for (int n = 0; n < reads; n++) EACH_VECTOR((Vector *)read[n].columns)[j] = sums[n][j];
}

// Transpose a matrix of [rows, columns] that is stored in strips.
static void transpose(float *out, float *in, long rows, long columns) {
    for (long i = 0; i < rows; i += STRIP)
        for (long j = 0; j < columns; j += STRIP) {
            Matrix part = {in + j * rows + i * STRIP, 1, STRIP};
            copy(out + i * columns + j * STRIP, STRIP, part, min(STRIP, columns - j), min(STRIP, rows - i));
        }
}

// A thread's vectors for each token of a block of one head. Each is `width` long, and padded with zeros.
typedef struct {
    long width;
    float *query, *key, *decay, *decayed_query, *decayed_key, *u;
    float *grad_output, *grad_u, *grad_read, *from_query, *from_write, *from_read;
} Work;

static Work new_work(Sizes s) {
    long width = padded(max(s.keys, s.values)), size = BLOCK * width;
    float *at = zeros(12 * size);
#define PART(n) at + n * size
    return (Work){
        width, PART(0), PART(1), PART(2), PART(3), PART(4), PART(5), PART(6),
        PART(7), PART(8), PART(9), PART(10), PART(11),
    };
}

static void load_keys(Work w, Inputs in, Sizes s, Block block, long head) {
    long group = head / (s.heads / s.groups);
    for (long t = 0; t < block.length; t++) {
        long token = block.start + t, at = t * w.width;
        float *query = in.query + token * s.query_stride + group * s.keys;
        float *key = in.key + token * s.key_stride + group * s.keys;
        float *decay = in.decay + (token * s.heads + head) * s.decays;
        if (s.decays > 1) memcpy(w.decay + at, decay, 4 * s.keys);
        else for (long i = 0; i < s.keys; i++) w.decay[at + i] = *decay;
#pragma omp simd
        for (long i = 0; i < s.keys; i++) {
            w.query[at + i] = query[i];
            w.key[at + i] = key[i];
            w.decayed_query[at + i] = w.decay[at + i] * query[i];
            w.decayed_key[at + i] = w.decay[at + i] * key[i];
        }
    }
}

static inline float *value_of(Inputs in, Sizes s, long token, long head) {
    return in.value + token * s.value_stride + head * s.values;
}

static inline float *error_of(Inputs in, Sizes s, long token, long head) {
    return s.corrects ? in.errors + (token * s.heads + head) * s.values : value_of(in, s, token, head);
}

static inline float *saved_state(Inputs in, Sizes s, Block block, long head) {
    return in.states + (block.saved * s.heads + head) * s.keys * padded(s.values);
}

static void forward_block(Work w, Inputs in, Sizes s, Block block, long head, float *state, float *output) {
    load_keys(w, in, s, block, head);
    for (long first = 0; first < s.values; first += STRIP) {
        float *strip = state + first * s.keys, u[STRIP] = {}, before[STRIP];
        long columns = min(STRIP, s.values - first);
        for (long t = 0; t < block.length; t++) {
            long token = block.start + t, at = t * w.width, row = token * s.heads + head;
            float *value = value_of(in, s, token, head) + first, *error = error_of(in, s, token, head) + first;
            if (s.corrects) {
                read_strip(strip, s.keys, w.decayed_key + at, before);
                for (long j = 0; j < columns; j++) error[j] = value[j] - before[j];
            }
            for (long j = 0; j < columns; j++) u[j] = in.beta[row] * error[j];
            Pair reads[] = {{w.decayed_query + at, before}}, adds[] = {{w.key + at, u}};
            sweep(strip, s.keys, w.decay + at, false, 1, reads, 1, adds);
            float own = dot(w.query + at, w.key + at, s.keys), *out = output + row * s.values + first;
            for (long j = 0; j < columns; j++) out[j] = before[j] + own * u[j] + in.skip[head] * value[j];
        }
    }
}

// The blocks from `trees[i]` to `trees[i + 1]` follow none outside that range.
void matrix_scan_forward(
    float *query, float *key, float *value, float *decay, float *beta, float *skip, float *errors, float *states,
    float *output, Sizes *sizes, Block *blocks, long *trees, long tree_count
) {
    Sizes s = *sizes;
    Inputs in = {query, key, value, decay, beta, skip, errors, states};
    long size = s.keys * padded(s.values);
#pragma omp parallel
    {
        unsigned setting = flush_subnormals();
        Work w = new_work(s);
        float *state = zeros(size);
#pragma omp for collapse(2) schedule(dynamic)
        for (long tree = 0; tree < tree_count; tree++)
            for (long head = 0; head < s.heads; head++)
                for (long b = trees[tree]; b < trees[tree + 1]; b++) {
                    Block block = blocks[b];
                    if (block.previous < 0) memset(state, 0, 4 * size);
                    else if (block.previous != b - 1)
                        memcpy(state, saved_state(in, s, blocks[block.previous], head), 4 * size);
                    forward_block(w, in, s, block, head, state, output);
                    if (block.saved >= 0) memcpy(saved_state(in, s, block, head), state, 4 * size);
                }
        free(state);
        free(w.query);
        _mm_setcsr(setting);
    }
}

typedef struct {
    float *output;
    float *query, *key;  // [tokens, units, keys], summed over the heads of each unit
    float *value, *log_decay, *beta, *skip;  // the last is [tokens, heads]
} Gradients;

// Take `grad_state` from the block's end to its start, and find the gradient of each u and of each S^T key.
static void backward_values(Work w, Inputs in, Sizes s, Block block, long head, float *grad_state) {
    for (long first = 0; first < s.values; first += STRIP) {
        float *strip = grad_state + first * s.keys;
        for (long t = block.length - 1; t >= 0; t--) {
            long at = t * w.width;
            float *grad_output = w.grad_output + at + first, *grad_u = w.grad_u + at + first;
            float *grad_read = w.grad_read + at + first, own = dot(w.query + at, w.key + at, s.keys);
            float beta = in.beta[(block.start + t) * s.heads + head];
            Pair reads[] = {{w.key + at, grad_u}};
            Pair adds[] = {{w.decayed_query + at, grad_output}, {w.decayed_key + at, grad_read}};
            if (s.corrects) read_strip(strip, s.keys, w.key + at, grad_u);
            else sweep(strip, s.keys, w.decay + at, false, 1, reads, 1, adds);
            for (long j = 0; j < STRIP; j++) grad_u[j] += own * grad_output[j];
            if (!s.corrects) continue;
            for (long j = 0; j < STRIP; j++) grad_read[j] = -beta * grad_u[j];
            sweep(strip, s.keys, w.decay + at, false, 0, NULL, 2, adds);
        }
    }
}

// Find what each query and key gets through the state, from the transposes of the block's first state and of the
// gradient of its last. `anchor` gets the gradient of the first token's log decay.
static void backward_keys(Work w, Sizes s, long length, float *state, float *grad_state, float *anchor) {
    for (long first = 0; first < s.keys; first += STRIP) {
        float *strip = state + first * s.values, *grad_strip = grad_state + first * s.values;
        for (long t = length - 1; t >= 0; t--) {
            long at = t * w.width, here = at + first;
            Pair reads[] = {{w.u + at, w.from_write + here}};
            Pair adds[] = {{w.grad_output + at, w.decayed_query + here}, {w.grad_read + at, w.decayed_key + here}};
            if (s.corrects) sweep(grad_strip, s.values, w.decay + here, true, 1, reads, 2, adds);
            else sweep(grad_strip, s.values, w.decay + here, true, 1, reads, 1, adds);
        }
        memset(anchor + first, 0, 4 * STRIP);
        for (long i = 0; i < s.values * STRIP; i += STRIP)
            for (long j = 0; j < STRIP; j++) anchor[first + j] += strip[i + j] * grad_strip[i + j];
        for (long t = 0; t < length; t++) {
            long at = t * w.width, here = at + first;
            Pair reads[] = {{w.grad_output + at, w.from_query + here}, {w.grad_read + at, w.from_read + here}};
            Pair adds[] = {{w.u + at, w.key + here}};
            if (s.corrects) sweep(strip, s.values, w.decay + here, true, 2, reads, 1, adds);
            else sweep(strip, s.values, w.decay + here, true, 1, reads, 1, adds);
        }
    }
}

// Each token's log decay has the gradient of the one before, less what that token read and plus what it wrote. What a
// token reads of its own write is left out of both: it would cancel, and leave only its rounding.
static void store_gradients(Work w, Inputs in, Sizes s, Block block, long head, Gradients grad, float *grad_log) {
    for (long t = 0; t < block.length; t++) {
        long token = block.start + t, at = t * w.width, row = token * s.heads + head;
        float *grad_output = w.grad_output + at, *grad_value = grad.value + row * s.values;
        for (long j = 0; j < s.values; j++)
            grad_value[j] = in.beta[row] * w.grad_u[at + j] + in.skip[head] * grad_output[j];
        grad.beta[row] = dot(w.grad_u + at, error_of(in, s, token, head), s.values);
        grad.skip[row] = dot(grad_output, value_of(in, s, token, head), s.values);
        if (s.decays > 1) memcpy(grad.log_decay + row * s.keys, grad_log, 4 * s.keys);

        float own = dot(grad_output, w.u + at, s.values), total = 0;
        float *grad_query = grad.query + row / s.unit * s.keys, *grad_key = grad.key + row / s.unit * s.keys;
#pragma omp simd reduction(+ : total)
        for (long i = 0; i < s.keys; i++) {
            float query = w.query[at + i], key = w.key[at + i], from_write = w.from_write[at + i];
            float from_query = w.decay[at + i] * w.from_query[at + i];
            float from_read = w.decay[at + i] * w.from_read[at + i];
            grad_query[i] += from_query + own * key;
            grad_key[i] += from_write + from_read + own * query;
            total += grad_log[i];
            grad_log[i] += key * (from_write - from_read) - query * from_query;
        }
        if (s.decays == 1) grad.log_decay[row] = total;
    }
}

static void backward_tree(Work w, Inputs in, Sizes s, Block *blocks, long first, long end, long head, Gradients grad) {
    long size = s.keys * padded(s.values), transposed_size = s.values * padded(s.keys);
    float *state = zeros(transposed_size), *grad_transposed = zeros(transposed_size), *grad_log = zeros(w.width);
    float **grad_states = calloc(end - first, sizeof(float *));  // of the state after each block, once it has one
    for (long b = end - 1; b >= first; b--) {
        Block block = blocks[b];
        load_keys(w, in, s, block, head);
        for (long t = 0; t < block.length; t++) {
            long row = (block.start + t) * s.heads + head;
            float *error = error_of(in, s, block.start + t, head);
            memcpy(w.grad_output + t * w.width, grad.output + row * s.values, 4 * s.values);
            for (long j = 0; j < s.values; j++) w.u[t * w.width + j] = in.beta[row] * error[j];
        }
        float *grad_state = grad_states[b - first] ? grad_states[b - first] : zeros(size);
        transpose(grad_transposed, grad_state, s.keys, s.values);
        if (block.previous < 0) memset(state, 0, 4 * transposed_size);
        else transpose(state, saved_state(in, s, blocks[block.previous], head), s.keys, s.values);
        backward_values(w, in, s, block, head, grad_state);
        backward_keys(w, s, block.length, state, grad_transposed, grad_log);
        store_gradients(w, in, s, block, head, grad, grad_log);

        float **earlier = block.previous < 0 ? NULL : grad_states + block.previous - first;
        if (earlier && !*earlier) {
            *earlier = grad_state;
            continue;
        }
        if (earlier) for (long i = 0; i < size; i++) (*earlier)[i] += grad_state[i];
        free(grad_state);
    }
    free(grad_states);
    free(state);
    free(grad_transposed);
    free(grad_log);
}

// `grad_query` and `grad_key` must be zero.
void matrix_scan_backward(
    float *query, float *key, float *value, float *decay, float *beta, float *skip, float *errors, float *states,
    float *grad_output, float *grad_query, float *grad_key, float *grad_value, float *grad_log_decay, float *grad_beta,
    float *grad_skip, Sizes *sizes, Block *blocks, long *trees, long tree_count
) {
    Sizes s = *sizes;
    Inputs in = {query, key, value, decay, beta, skip, errors, states};
    Gradients grad = {grad_output, grad_query, grad_key, grad_value, grad_log_decay, grad_beta, grad_skip};
#pragma omp parallel
    {
        unsigned setting = flush_subnormals();
        Work w = new_work(s);
#pragma omp for collapse(2) schedule(dynamic)
        for (long tree = 0; tree < tree_count; tree++)
            for (long unit = 0; unit < s.heads / s.unit; unit++)
                for (long head = unit * s.unit; head < (unit + 1) * s.unit; head++)
                    backward_tree(w, in, s, blocks, trees[tree], trees[tree + 1], head, grad);
        free(w.query);
        _mm_setcsr(setting);
    }
}
