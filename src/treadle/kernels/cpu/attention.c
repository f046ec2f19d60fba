// Flash attention on a layout. A block is a run of one segment's queries, of all the heads that share a key head.
// Its queries are the columns of the scores, so the softmax goes down the rows, a vector at a time.

#include <math.h>

#include "exponential.h"
#include "tile.h"

enum { QUERIES = 3 * COLUMNS, KEYS = 16 * ROWS, WIDEST = 256 };

typedef struct {  // as in `attention.py`
    float *query, *key, *value, *result, *totals;  // `totals` is the logsumexp of each query's scores
    float *of_result, *of_query, *of_key, *of_value;
    int *bounds, *key_bounds;
    long *paths;
    long segments, keys, key_heads, group, key_size, value_size, window, parts;
    float scale;
} Job;

typedef struct {
    long head, count, first, end;  // its key head, its queries, and the keys in their reach, along the paths
    long places[QUERIES];          // among [tokens x heads]
    int lasts[QUERIES];            // the last key that each sees
} Block;

typedef float Columns[WIDEST][QUERIES];

static long padded(long size) { return COLUMNS * pieces(size, COLUMNS); }

static void multiply(Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool add) {
    for (long j = 0; j < columns; j += COLUMNS)
        for (long i = 0; i < rows; i += ROWS) {
            Matrix along = {from(a, i, 0).at, a.down, 1}, down = {along.at, 1, a.across};  // the compiler sees the 1
            if (a.across == 1) tile(from(c, i, j), along, from(b, 0, j), min(ROWS, rows - i), COLUMNS, depth, add);
            else tile(from(c, i, j), down, from(b, 0, j), min(ROWS, rows - i), COLUMNS, depth, add);
        }
}

static Matrix by_query(float (*at)[QUERIES]) { return (Matrix){at[0], QUERIES, 1}; }

// Copy some rows of a tensor to `out`, times a scale, and with zeros up to a whole number of tiles.
static Matrix gather(float *out, float *tensor, const long *places, long count, long size, float scale) {
    for (long i = 0; i < count; i++) {
#pragma omp simd
        for (long d = 0; d < size; d++) out[i * padded(size) + d] = tensor[places[i] * size + d] * scale;
        for (long d = size; d < padded(size); d++) out[i * padded(size) + d] = 0;
    }
    return (Matrix){out, padded(size), 1};
}

static void scatter(float *tensor, const long *places, Matrix rows, long count, long size) {
    for (long i = 0; i < count; i++)
#pragma omp simd
        for (long d = 0; d < size; d++) tensor[places[i] * size + d] += rows.at[i * rows.down + d];
}

static void as_columns(Columns out, Matrix rows, long count, long size) {
    if (count % COLUMNS) memset(out, 0, size * sizeof out[0]);
    copy(out[0], QUERIES, turned(rows), size, count);
}

// The places of the keys from `first` on, and the keys.
static Matrix keys_from(const Job *job, const Block *block, long first, long count, long *places, float *out) {
    for (long j = 0; j < count; j++)
        places[j] = (job->paths ? job->paths[first + j] : first + j) * job->key_heads + block->head;
    return gather(out, job->key, places, count, job->key_size, 1);
}

static void hide(float (*scores)[QUERIES], const Job *job, const Block *block, long first, long count) {
    int window = job->window;
    for (int key = first; key < first + count; key++)
        if (key > block->lasts[0] || block->lasts[block->count - 1] - key >= window)
#pragma omp simd
            for (long q = 0; q < QUERIES; q++) {
                float *score = &scores[key - first][q];
                *score = (unsigned)(block->lasts[q] - key) < window ? *score : -INFINITY;
            }
}

static void forward_block(const Job *job, const Block *block, long part) {
    long count = block->count, wide = padded(count), size = job->key_size, width = job->value_size, places[KEYS];
    float rows[(KEYS + 1) * WIDEST], scores[KEYS][QUERIES], tops[QUERIES], masses[QUERIES] = {};
    Columns queries, sums;
    as_columns(queries, gather(rows, job->query, block->places, count, size, job->scale), count, size);
    memset(sums, 0, width * sizeof sums[0]);
    for (long q = 0; q < QUERIES; q++) tops[q] = -1e30f;
    for (long first = block->first; first < block->end; first += KEYS) {
        long keys = min(KEYS, block->end - first);
        float shrinks[QUERIES];
        Matrix key = keys_from(job, block, first, keys, places, rows);
        multiply(by_query(scores), key, by_query(queries), keys, wide, size, false);
        hide(scores, job, block, first, keys);
        memcpy(shrinks, tops, sizeof tops);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) tops[q] = scores[j][q] > tops[q] ? scores[j][q] : tops[q];
        for (long q = 0; q < wide; q++) masses[q] *= shrinks[q] = exponential(shrinks[q] - tops[q]);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) masses[q] += scores[j][q] = exponential(scores[j][q] - tops[q]);
        for (long d = 0; d < width; d++)
            for (long q = 0; q < wide; q++) sums[d][q] *= shrinks[q];
        Matrix value = gather(rows, job->value, places, keys, width, 1);
        multiply(by_query(sums), turned(value), by_query(scores), width, wide, keys, true);
    }
    copy(rows, width, turned(by_query(sums)), count, width);
    for (long q = 0; q < count; q++) {
        job->totals[block->places[q]] = tops[q] + logf(masses[q]);
        for (long d = 0; d < width; d++) job->result[block->places[q] * width + d] = rows[q * width + d] / masses[q];
    }
}

static void backward_block(const Job *job, const Block *block, long part) {
    long count = block->count, wide = padded(count), size = job->key_size, width = job->value_size, places[KEYS];
    long slab = part * job->keys * job->key_heads;  // each part sums the keys' and values' gradients by itself
    float query_rows[QUERIES * WIDEST], outer_rows[QUERIES * WIDEST], key_rows[(KEYS + 1) * WIDEST];
    float rows[KEYS * WIDEST];
    float shares[KEYS][QUERIES], slopes[KEYS][QUERIES], totals[QUERIES] = {}, means[QUERIES] = {};
    Columns queries, outers, sums;
    Matrix query = gather(query_rows, job->query, block->places, count, size, job->scale);
    Matrix outer = gather(outer_rows, job->of_result, block->places, count, width, 1);
    as_columns(queries, query, count, size);
    as_columns(outers, outer, count, width);
    for (long q = 0; q < count; q++) {
        float mean = 0, *result = job->result + block->places[q] * width;
#pragma omp simd reduction(+ : mean)
        for (long d = 0; d < width; d++) mean += outer.at[q * outer.down + d] * result[d];
        means[q] = mean, totals[q] = job->totals[block->places[q]];
    }
    for (long first = block->first; first < block->end; first += KEYS) {
        long keys = min(KEYS, block->end - first);
        Matrix key = keys_from(job, block, first, keys, places, key_rows);
        Matrix value = gather(rows, job->value, places, keys, width, 1), of_key = {rows, key.down, 1}, of_value = value;
        multiply(by_query(shares), key, by_query(queries), keys, wide, size, false);
        multiply(by_query(slopes), value, by_query(outers), keys, wide, width, false);
        hide(shares, job, block, first, keys);
        for (long j = 0; j < keys; j++)
            for (long q = 0; q < wide; q++) {
                shares[j][q] = exponential(shares[j][q] - totals[q]);
                slopes[j][q] = shares[j][q] * (slopes[j][q] - means[q]);
            }
        multiply(by_query(sums), turned(key), by_query(slopes), size, wide, keys, first > block->first);
        multiply(of_value, by_query(shares), outer, keys, outer.down, count, false);
        scatter(job->of_value + slab * width, places, of_value, keys, width);
        multiply(of_key, by_query(slopes), query, keys, query.down, count, false);
        scatter(job->of_key + slab * size, places, of_key, keys, size);
    }
    copy(rows, size, turned(by_query(sums)), count, size);
    for (long q = 0; q < count; q++)
        for (long d = 0; d < size; d++) job->of_query[block->places[q] * size + d] = rows[q * size + d] * job->scale;
}

// A task is one key head and every `parts`th block, so the order of each sum is fixed.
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
                    block.places[q] = (token * job->key_heads + block.head) * group + own % group;
                    block.lasts[q] = job->key_bounds[segment + 1] - (end - token);
                }
                block.first = max(job->key_bounds[segment], block.lasts[0] + 1 - job->window);
                block.end = block.lasts[QUERIES - 1] + 1;
                (job->of_result ? backward_block : forward_block)(job, &block, part);
            }
        }
    }
}
