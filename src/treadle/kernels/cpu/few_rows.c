// x W' for an x of few rows, as in decoding, where reading the weight from memory takes as long as the arithmetic.
//
// The weight is read once, in its own order, a tile at a time. While the rows of x are multiplied by one tile, the next
// is prefetched. An output depends neither on the number of threads nor on the other rows.

#include <stdlib.h>

#include "dots.h"

enum { MAX_ROWS = 128 };  // keep in step with kernels/few_rows.py
enum { TILE_ROWS = 3, TILE_COLUMNS = LANES / 2 };  // their sums and operands fill the registers
enum { TILE_DEPTH = 768 };  // a tile of the weight stays in the first cache
enum { LONG_ROW = 1 << 14 };  // bytes
enum { LARGE = 1 << 15 };  // with a smaller weight, starting threads costs more than it saves

typedef float Sums __attribute__((vector_size(4 * TILE_COLUMNS), aligned(4)));

typedef struct {
    char *at;          // how far the next columns' weights have been prefetched
    long step, lines;  // the bytes and the cache lines to prefetch for each vector along the depth
} Prefetch;

static inline Sums first_half(Vector whole) { return (union { Vector whole; Sums first; }){whole}.first; }

// Add the dot products of a constant number of rows with a tile's to `sums`. Rows are `x_down` and `w_down` apart.
static inline __attribute__((always_inline)) void multiply(
    Sums *sums, const float *x, long x_down, const float *w, long w_down, int rows, long depth, Prefetch *ahead
) {
    Vector dots[TILE_ROWS][TILE_COLUMNS] = {};
    char *next = ahead->at;
    for (long k = 0; k < depth; k += LANES) {
        for (long line = 0; line < ahead->lines; line++) __builtin_prefetch(next + 64 * line, 0, 2);
        next += ahead->step;
#pragma GCC unroll 8
        for (int j = 0; j < TILE_COLUMNS; j++) {
            Vector weights = *(Vector *)(w + j * w_down + k);
#if LANES == 8 || defined __AVX512F__
            __asm__("" : "+v"(weights));  // one load for all rows, which the compiler would repeat for each
#endif
#pragma GCC unroll 3
            for (int i = 0; i < rows; i++) dots[i][j] += weights * *(Vector *)(x + i * x_down + k);
        }
    }
    ahead->at = next;
#pragma GCC unroll 3
    for (int i = 0; i < rows; i++) sums[i] += first_half(lane_sums(dots[i], TILE_COLUMNS));
}

// Compute up to TILE_COLUMNS columns of the output for all rows. `x` is fp32, and padded to `width`.
static void multiply_columns(
    Sums *sums, const float *x, char *weight, long rows, long columns, long depth, long item_size
) {
    long width = rounded_up(depth, LANES), deep = rounded_up(ceil_div(width, ceil_div(width, TILE_DEPTH)), LANES);
    long bytes = TILE_COLUMNS * depth * item_size;
    Prefetch ahead = {weight + bytes, ceil_div(bytes, ceil_div(rows, TILE_ROWS) * width / LANES)};
    // The processor's own prefetching does better if the weight is used only once, or if its rows are long.
    if (rows > TILE_ROWS && depth * item_size <= LONG_ROW) ahead.lines = ceil_div(ahead.step, 64);
    float tile[TILE_COLUMNS * TILE_DEPTH] __attribute__((aligned(64)));
    for (long k = 0; k < width; k += deep) {
        long count = min(deep, width - k), down = depth;
        float *w = (float *)weight + k;
        if (item_size != 4 || columns < TILE_COLUMNS || k + count > depth) {
            for (long j = 0; j < TILE_COLUMNS; j++) {
                long size = j < columns ? min(count, depth - k) : 0;
                read_row((Vector *)(tile + j * count), 1, weight + (j * depth + k) * item_size, size, count, item_size);
            }
            w = tile, down = count;
        }
        long i = 0;
        for (; i + 3 <= rows; i += 3) multiply(sums + i, x + i * width + k, width, w, down, 3, count, &ahead);
        if (rows - i == 2) multiply(sums + i, x + i * width + k, width, w, down, 2, count, &ahead);
        if (rows - i == 1) multiply(sums + i, x + i * width + k, width, w, down, 1, count, &ahead);
    }
}

// out = x weight' + bias. All are dense, and have elements of `item_size` bytes. `bias` may be null. Return 0, or 1 if
// there is no memory.
int few_rows(char *out, char *x, char *weight, char *bias, long rows, long columns, long depth, long item_size) {
    long width = rounded_up(depth, LANES);
    float *padded = aligned_alloc(64, rounded_up(rows * width * sizeof(float), 64));
    if (!padded) return 1;
    for (long i = 0; i < rows; i++)
        read_row((Vector *)(padded + i * width), 1, x + i * depth * item_size, depth, width, item_size);
#pragma omp parallel for if (columns * depth > LARGE)
    for (long j = 0; j < columns; j += TILE_COLUMNS) {
        long count = min(TILE_COLUMNS, columns - j);
        Sums sums[MAX_ROWS], first = {};
        if (bias) first = first_half(last_lanes(bias + j * item_size, 0, count, item_size));
        for (long i = 0; i < rows; i++) sums[i] = first;
        multiply_columns(sums, padded, weight + j * depth * item_size, rows, count, depth, item_size);
        for (long i = 0; i < rows; i++) {
            long at = i * columns + j;
            if (item_size == 4 && count == TILE_COLUMNS) *(Sums *)((float *)out + at) = sums[i];
            else if (item_size == 4) memcpy((float *)out + at, sums + i, 4 * count);
            else for (long n = 0; n < count; n++) ((Bf16 *)out)[at + n] = to_bf16(sums[i][n]);
        }
    }
    free(padded);
    return 0;
}
