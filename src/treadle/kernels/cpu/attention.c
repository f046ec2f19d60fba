// Flash attention on an `AttentionLayout`. A block is a run of one segment's queries, from all the query heads that
// share one key head. The queries are the columns of the score matrix, so the softmax runs down the rows and is
// vectorised across queries.

#include <math.h>

#include "exponential.h"
#include "tile.h"

enum { QUERIES = 3 * COLUMNS, KEYS = 16 * ROWS, MAX_HEAD_SIZE = 256 };

typedef struct {  // keep in step with `_Job` in attention.py
    float *query, *key, *value, *result, *logsumexp;  // `logsumexp` has one number for each query
    float *grad_result, *grad_query, *grad_key, *grad_value;
    int *bounds, *key_bounds;
    long *paths;
    int *ahead;
    long segments, keys, key_heads, group, key_size, value_size, window, parts;
    float scale;
} Job;

typedef struct {
    long head, count, first, end;  // its key head, its number of queries, and the range of keys that they attend to
    long indices[QUERIES];  // each query's row in [tokens x heads]
    int firsts[QUERIES], lasts[QUERIES];  // the first and the last key that each query attends to
} Block;

typedef float Columns[MAX_HEAD_SIZE][QUERIES];

static long padded(long size) { return COLUMNS * ceil_div(size, COLUMNS); }

// c = a b, or c += a b. `columns` is a multiple of COLUMNS.
static void multiply(Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool add) {
    for (long j = 0; j < columns; j += COLUMNS)
        for (long i = 0; i < rows; i += ROWS) {
            // A literal stride of 1 lets the compiler specialise `tile`.
            Matrix along = {submatrix(a, i, 0).at, a.down, 1}, down = {along.at, 1, a.across};
            if (a.across == 1)
                tile(submatrix(c, i, j), along, submatrix(b, 0, j), min(ROWS, rows - i), COLUMNS, depth, add);
            else
                tile(submatrix(c, i, j), down, submatrix(b, 0, j), min(ROWS, rows - i), COLUMNS, depth, add);
        }
}

static Matrix by_query(float (*at)[QUERIES]) { return (Matrix){at[0], QUERIES, 1}; }

// Gather the rows of `tensor` at `indices` into `out`, times `scale`, and pad each with zeros to whole tiles.
static Matrix gather(float *out, float *tensor, const long *indices, long count, long size, float scale) {
    for (long i = 0; i < count; i++) {
#pragma omp simd
        for (long d = 0; d < size; d++) out[i * padded(size) + d] = tensor[indices[i] * size + d] * scale;
        for (long d = size; d < padded(size); d++) out[i * padded(size) + d] = 0;
    }
    return (Matrix){out, padded(size), 1};
}

// Add `rows` to the rows of `tensor` at `indices`.
static void scatter_add(float *tensor, const long *indices, Matrix rows, long count, long size) {
    for (long i = 0; i < count; i++)
#pragma omp simd
        for (long d = 0; d < size; d++) tensor[indices[i] * size + d] += rows.at[i * rows.down + d];
}

static void as_columns(Columns out, Matrix rows, long count, long size) {
    if (count % COLUMNS) memset(out, 0, size * sizeof out[0]);
    copy(out[0], QUERIES, transposed(rows), size, count);
}

// Gather `count` keys from `first` on into `out`, and write their row numbers to `indices`.
static Matrix gather_keys(const Job *job, const Block *block, long first, long count, long *indices, float *out) {
    for (long j = 0; j < count; j++)
        indices[j] = (job->paths ? job->paths[first + j] : first + j) * job->key_heads + block->head;
    return gather(out, job->key, indices, count, job->key_size, 1);
}

// Set to -inf the scores of keys that a query does not attend to.
static void mask_scores(float (*scores)[QUERIES], const Block *block, long first, long count) {
    for (int key = first; key < first + count; key++)
        if (key > block->lasts[0] || key < block->firsts[block->count - 1])
#pragma omp simd
            for (long q = 0; q < QUERIES; q++) {
                float *score = &scores[key - first][q];
                *score = (block->firsts[q] <= key) & (key <= block->lasts[q]) ? *score : -INFINITY;
            }
}

// The online softmax: `maxima` and `exp_sums` are updated for each tile of keys, and the output is rescaled to match.
static void forward_block(const Job *job, const Block *block, long part) {
    long count = block->count, wide = padded(count), size = job->key_size, width = job->value_size, indices[KEYS];
    float rows[(KEYS + 1) * MAX_HEAD_SIZE], scores[KEYS][QUERIES], maxima[QUERIES], exp_sums[QUERIES] = {};
    Columns queries, sums;
    as_columns(queries, gather(rows, job->query, block->indices, count, size, job->scale), count, size);
    memset(sums, 0, width * sizeof sums[0]);
    for (long q = 0; q < QUERIES; q++) maxima[q] = -1e30f;
    for (long first = block->first; first < block->end; first += KEYS) {
        long keys = min(KEYS, block->end - first);
        float rescale[QUERIES];
        Matrix key = gather_keys(job, block, first, keys, indices, rows);
        multiply(by_query(scores), key, by_query(queries), keys, wide, size, false);
        mask_scores(scores, block, first, keys);
        memcpy(rescale, maxima, sizeof maxima);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) maxima[q] = scores[j][q] > maxima[q] ? scores[j][q] : maxima[q];
        for (long q = 0; q < wide; q++) exp_sums[q] *= rescale[q] = exponential(rescale[q] - maxima[q]);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) exp_sums[q] += scores[j][q] = exponential(scores[j][q] - maxima[q]);
        for (long d = 0; d < width; d++)
            for (long q = 0; q < wide; q++) sums[d][q] *= rescale[q];
        Matrix value = gather(rows, job->value, indices, keys, width, 1);
        multiply(by_query(sums), transposed(value), by_query(scores), width, wide, keys, true);
    }
    copy(rows, width, transposed(by_query(sums)), count, width);
    for (long q = 0; q < count; q++) {
        job->logsumexp[block->indices[q]] = maxima[q] + logf(exp_sums[q]);
        for (long d = 0; d < width; d++) job->result[block->indices[q] * width + d] = rows[q * width + d] / exp_sums[q];
    }
}

// With P the softmax, O the output and dO its gradient:
//     dV = P' dO,    dS = P * (dO V' - rowsum(dO * O)),    dQ = dS K,    dK = dS' Q
static void backward_block(const Job *job, const Block *block, long part) {
    long count = block->count, wide = padded(count), size = job->key_size, width = job->value_size, indices[KEYS];
    // Each part has its own partial sum of the keys' and values' gradients.
    long slab = part * job->keys * job->key_heads;
    float query_rows[QUERIES * MAX_HEAD_SIZE], grad_rows[QUERIES * MAX_HEAD_SIZE], key_rows[(KEYS + 1) * MAX_HEAD_SIZE];
    float rows[KEYS * MAX_HEAD_SIZE];
    float probs[KEYS][QUERIES], grad_scores[KEYS][QUERIES], logsumexp[QUERIES] = {}, deltas[QUERIES] = {};
    Columns queries, grad_outs, sums;
    Matrix query = gather(query_rows, job->query, block->indices, count, size, job->scale);
    Matrix grad_out = gather(grad_rows, job->grad_result, block->indices, count, width, 1);
    as_columns(queries, query, count, size);
    as_columns(grad_outs, grad_out, count, width);
    for (long q = 0; q < count; q++) {
        float delta = 0, *result = job->result + block->indices[q] * width;
#pragma omp simd reduction(+ : delta)
        for (long d = 0; d < width; d++) delta += grad_out.at[q * grad_out.down + d] * result[d];
        deltas[q] = delta;
        logsumexp[q] = job->logsumexp[block->indices[q]];
    }
    for (long first = block->first; first < block->end; first += KEYS) {
        long keys = min(KEYS, block->end - first);
        Matrix key = gather_keys(job, block, first, keys, indices, key_rows);
        Matrix value = gather(rows, job->value, indices, keys, width, 1);
        Matrix grad_key = {rows, key.down, 1}, grad_value = value;
        multiply(by_query(probs), key, by_query(queries), keys, wide, size, false);
        multiply(by_query(grad_scores), value, by_query(grad_outs), keys, wide, width, false);
        mask_scores(probs, block, first, keys);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) {
                probs[j][q] = exponential(probs[j][q] - logsumexp[q]);
                grad_scores[j][q] = probs[j][q] * (grad_scores[j][q] - deltas[q]);
            }
        multiply(by_query(sums), transposed(key), by_query(grad_scores), size, wide, keys, first > block->first);
        multiply(grad_value, by_query(probs), grad_out, keys, grad_out.down, count, false);
        scatter_add(job->grad_value + slab * width, indices, grad_value, keys, width);
        multiply(grad_key, by_query(grad_scores), query, keys, query.down, count, false);
        scatter_add(job->grad_key + slab * size, indices, grad_key, keys, size);
    }
    copy(rows, size, transposed(by_query(sums)), count, size);
    for (long q = 0; q < count; q++)
        for (long d = 0; d < size; d++) job->grad_query[block->indices[q] * size + d] = rows[q * size + d] * job->scale;
}

// Run the backward pass if `grad_result` is set, and otherwise the forward pass. A task is one key head and every
// `parts`-th block, so the order of each sum is deterministic.
void attend(const Job *job) {
#pragma omp parallel for
    for (long task = 0; task < job->key_heads * job->parts; task++) {
        long part = task % job->parts, number = 0, group = job->group;
        Block block = {.head = task / job->parts};
        for (long segment = 0; segment < job->segments; segment++) {
            long start = job->bounds[segment], end = job->bounds[segment + 1];
            for (long at = start * group; at < end * group; at += QUERIES) {
                if (number++ % job->parts != part) continue;
                block.count = min(QUERIES, end * group - at);
                for (long q = 0; q < QUERIES; q++) {
                    long own = at + min(q, block.count - 1), token = own / group;
                    block.indices[q] = (token * job->key_heads + block.head) * group + own % group;
                    long own_key = job->key_bounds[segment + 1] - (end - token);
                    block.firsts[q] = max(job->key_bounds[segment], own_key + 1 - job->window);
                    block.lasts[q] = own_key + (job->ahead ? job->ahead[token] : 0);
                }
                block.first = block.firsts[0];
                block.end = block.lasts[QUERIES - 1] + 1;
                (job->grad_result ? backward_block : forward_block)(job, &block, part);
            }
        }
    }
}
