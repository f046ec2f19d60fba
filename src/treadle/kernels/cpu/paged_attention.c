// The attention of kernels/paged_attention.py, in fp32 whatever the pages hold.
//
// A sequence's keys are cut into splits of a fixed length, which are attended to apart and then merged. So one long
// sequence keeps all threads busy, and an output depends neither on the number of threads nor on the other sequences.
// Consecutive tasks are the same split of consecutive sequences, so pages that they share come from memory once.

#include <math.h>
#include <omp.h>

#include "dots.h"
#include "exponential.h"

enum { SPLIT = 256, MAX_HEAD_SIZE = 1024 };  // keep in step with paged_attention.py
enum { QUERIES = 16 };                       // the most query heads that attend to a split in one pass over it
enum { WIDE = 4 * LANES };                   // the dimensions of the output that are summed at a time
enum { LARGE = 1 << 15 };                    // with fewer multiplications, starting threads costs more than it saves

typedef struct {  // keep in step with `_Job` in paged_attention.py
    char *query, *keys, *values, *out;
    float *sinks;     // or null
    float *partials;  // [sequences, heads, splits, value size + 2]: weighted sum, largest score, weights' sum
    int *table, *lengths;
    long sequences, key_heads, group, key_size, value_size, page_size, table_width, splits, item_size, window, chunk;
    float scale, cap;
} Job;

typedef Vector Row[MAX_HEAD_SIZE / LANES] __attribute__((aligned(64)));
typedef Vector Tile[MAX_HEAD_SIZE / LANES][LANES] __attribute__((aligned(64)));  // by dimensions, and then by row

static long first_attended(const Job *job, long length) {
    if (job->chunk) return max(0, length - 1) / job->chunk * job->chunk;
    return job->window ? max(0, length - job->window) : 0;
}

// Read up to LANES rows into `tile`, and pad it with rows of zeros. Rows from `count` on are not touched.
static inline void read_tile(Tile tile, char **rows, long count, long size, long width, long item_size) {
    for (long j = 0; j < min(count, LANES); j++) read_row(&tile[0][j], LANES, rows[j], size, width, item_size);
    for (long j = count; j < LANES; j++)
        for (long d = 0; d < width / LANES; d++) tile[d][j] = (Vector){};
}

// Prefetch one query's share of the next tile. Spread over the queries, the loads overlap with the arithmetic.
static inline __attribute__((always_inline)) void prefetch(char **rows, long count, long bytes, long query, long of) {
    for (long j = query; j < min(count, LANES); j += of)
        for (long at = 0; at < bytes; at += 64) __builtin_prefetch(rows[j] + at, 0, 2);
}

// Write the dot products of `queries` rows of the query with `count` keys. The values' rows follow the keys' in `rows`.
static void score(const Job *job, float (*scores)[SPLIT], const char *query, long queries, char **rows, long count) {
    long size = job->key_size, width = rounded_up(size, LANES), bytes = size * job->item_size;
    Row padded[QUERIES];
    Tile tile;
    for (long q = 0; q < queries; q++) read_row(padded[q], 1, query + q * bytes, size, width, job->item_size);
    for (long first = 0; first < count; first += LANES) {
        read_tile(tile, rows + first, count - first, size, width, job->item_size);
        long next = min(count, first + LANES);
        for (long q = 0; q < queries; q++) {
            prefetch(rows + next, 2 * count - next, bytes, q, queries);
            Vector sums[LANES] = {};
            for (long d = 0; d < width / LANES; d++)
#pragma GCC unroll 16
                for (long j = 0; j < LANES; j++) sums[j] += padded[q][d] * tile[d][j];
            *(Vector *)(scores[q] + first) = lane_sums(sums, LANES) * job->scale;
        }
    }
}

// Turn one query's scores into weights, e^(score - largest). Write the largest score and the weights' sum to `out`.
static void exponentiate(float *restrict scores, long count, float cap, float *out) {
    float largest = -INFINITY, total = 0;
    long padded = rounded_up(count, LANES);
    if (cap)
        for (long j = 0; j < count; j++) scores[j] = cap * tanhf(scores[j] / cap);
    for (long j = count; j < padded; j++) scores[j] = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (long j = 0; j < padded; j++) largest = scores[j] > largest ? scores[j] : largest;
#pragma omp simd reduction(+ : total)
    for (long j = 0; j < padded; j++) total += scores[j] = exponential(scores[j] - largest);
    out[0] = largest;
    out[1] = total;
}

// Write each query's weighted sum of `count` values to its row of `out`. Those rows are `stride` apart.
static void weigh(
    const Job *job, float *out, long stride, float (*weights)[SPLIT], long queries, char **rows, long count
) {
    long size = job->value_size, width = rounded_up(size, WIDE);
    Row totals[QUERIES];
    Tile tile;
    for (long q = 0; q < queries; q++) memset(totals[q], 0, width * sizeof(float));
    for (long first = 0; first < count; first += LANES) {
        read_tile(tile, rows + first, count - first, size, width, job->item_size);
        for (long q = 0; q < queries; q++) {
            prefetch(rows + first + LANES, count - first - LANES, size * job->item_size, q, queries);
            for (long d = 0; d < width / LANES; d += 4) {
                Vector sums[4] = {};
#pragma GCC unroll 16
                for (long j = 0; j < LANES; j++)
                    for (long i = 0; i < 4; i++) sums[i] += weights[q][first + j] * tile[d + i][j];
                for (long i = 0; i < 4; i++) totals[q][d + i] += sums[i];
            }
        }
    }
    for (long q = 0; q < queries; q++) memcpy(out + q * stride, totals[q], size * sizeof(float));
}

static void attend_to_split(const Job *job, long sequence, long key_head, long split) {
    long length = job->lengths[sequence], first = first_attended(job, length) + split * SPLIT;
    long count = min(SPLIT, length - first), stride = job->splits * (job->value_size + 2);
    if (count <= 0) return;

    char *rows[2 * SPLIT + LANES];
    const int *page = job->table + sequence * job->table_width + first / job->page_size;
    for (long j = 0, slot = first % job->page_size; j < count; j++) {
        long row = (*page * job->key_heads + key_head) * job->page_size + slot;
        rows[j] = job->keys + row * job->key_size * job->item_size;
        rows[count + j] = job->values + row * job->value_size * job->item_size;
        if (++slot == job->page_size) slot = 0, page++;
    }

    float scores[QUERIES][SPLIT];
    for (long member = 0; member < job->group; member += QUERIES) {
        long head = (sequence * job->key_heads + key_head) * job->group + member;
        long queries = min(QUERIES, job->group - member);
        float *out = job->partials + head * stride + split * (job->value_size + 2);
        score(job, scores, job->query + head * job->key_size * job->item_size, queries, rows, count);
        for (long q = 0; q < queries; q++) exponentiate(scores[q], count, job->cap, out + q * stride + job->value_size);
        weigh(job, out, stride, scores, queries, rows + count, count);
    }
}

// Merge the splits of one head of one sequence into its output.
static void merge(const Job *job, long sequence, long head) {
    long size = job->value_size, length = job->lengths[sequence], row = sequence * job->key_heads * job->group + head;
    long splits = ceil_div(length - first_attended(job, length), SPLIT);
    float (*partials)[size + 2] = (void *)(job->partials + row * job->splits * (size + 2));
    float largest = job->sinks ? job->sinks[head] : -INFINITY, sums[MAX_HEAD_SIZE];
    for (long split = 0; split < splits; split++) largest = fmaxf(largest, partials[split][size]);
    float total = job->sinks ? exponential(job->sinks[head] - largest) : 0;
    memset(sums, 0, size * sizeof(float));
    for (long split = 0; split < splits; split++) {
        float rescale = exponential(partials[split][size] - largest);
        total += rescale * partials[split][size + 1];
        for (long d = 0; d < size; d++) sums[d] += rescale * partials[split][d];
    }
    float inverse = splits ? 1 / total : 0;
    if (job->item_size == 4)
        for (long d = 0; d < size; d++) ((float *)job->out)[row * size + d] = sums[d] * inverse;
    else
        for (long d = 0; d < size; d++) ((Bf16 *)job->out)[row * size + d] = to_bf16(sums[d] * inverse);
}

// Return 0, or 1 without attending if a length does not fit the table.
int paged_attention(const Job *job) {
    long longest = 0, tokens = 0, heads = job->key_heads * job->group;
    for (long sequence = 0; sequence < job->sequences; sequence++) {
        long length = job->lengths[sequence], attended = length - first_attended(job, length);
        if (length < 0 || length > job->table_width * job->page_size) return 1;
        longest = max(longest, attended);
        tokens += attended;
    }
    long splits = ceil_div(longest, SPLIT), tasks = splits * job->key_heads * job->sequences;
    long run = max(1, min(8, tasks / (4 * omp_get_max_threads())));
#pragma omp parallel if (tokens * heads * job->key_size > LARGE)
    {
#pragma omp for collapse(3) schedule(dynamic, run)
        for (long split = 0; split < splits; split++)
            for (long key_head = 0; key_head < job->key_heads; key_head++)
                for (long sequence = 0; sequence < job->sequences; sequence++)
                    attend_to_split(job, sequence, key_head, split);
#pragma omp for collapse(2) nowait
        for (long sequence = 0; sequence < job->sequences; sequence++)
            for (long head = 0; head < heads; head++) merge(job, sequence, head);
    }
    return 0;
}
