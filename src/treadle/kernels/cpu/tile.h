// What the matmuls and attention share: a matmul tile whose sums stay in registers, and a transposing copy.

#include <stdbool.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

enum { ROWS = 6, COLUMNS = 2 * LANES };  // 12 sums and 3 operands fit AVX2's 16 registers

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
typedef int Shuffle __attribute__((vector_size(16)));

typedef struct {
    float *at;
    long down, across;  // the row and column strides
} Matrix;

static inline long min(long a, long b) { return a < b ? a : b; }
static inline long max(long a, long b) { return a > b ? a : b; }
static inline long ceil_div(long whole, long size) { return (whole + size - 1) / size; }
static inline Matrix transposed(Matrix m) { return (Matrix){m.at, m.across, m.down}; }
static inline Matrix submatrix(Matrix m, long row, long column) {
    return (Matrix){m.at + row * m.down + column * m.across, m.down, m.across};
}

// c = a b, or c += a b, for up to ROWS x COLUMNS outputs. It always reads ROWS rows of a and COLUMNS columns of b, and
// the rows of b must be contiguous.
static inline __attribute__((always_inline)) void tile(
    Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool add
) {
    Vector sums[ROWS][2] = {};
#pragma GCC unroll 6
    for (long i = 0; i < ROWS; i++) {
        __builtin_prefetch(submatrix(c, i, 0).at, 1);
        __builtin_prefetch(submatrix(c, i, COLUMNS - 1).at, 1);
    }
#pragma GCC unroll 4
    for (long k = 0; k < depth; k++) {
        const Vector *pair = (Vector *)(b.at + k * b.down);
#pragma GCC unroll 6
        for (long i = 0; i < ROWS; i++) {
            sums[i][0] += *submatrix(a, i, k).at * pair[0];
            sums[i][1] += *submatrix(a, i, k).at * pair[1];
        }
    }
    float scratch[ROWS][COLUMNS];
    bool whole = columns == COLUMNS && c.across == 1;
#pragma GCC unroll 6
    for (long i = 0; i < ROWS; i++) {
        if (i >= rows) break;
        Vector *pair = (Vector *)(whole ? submatrix(c, i, 0).at : scratch[i]);
        pair[0] = add && whole ? pair[0] + sums[i][0] : sums[i][0];
        pair[1] = add && whole ? pair[1] + sums[i][1] : sums[i][1];
    }
    for (long j = 0; j < (whole ? 0 : columns); j++)
        for (long i = 0; i < rows; i++) *submatrix(c, i, j).at = scratch[i][j] + (add ? *submatrix(c, i, j).at : 0);
}

// Copy `in`, whatever its strides, to `out`, whose row stride is `down`.
static inline void copy(float *out, long down, Matrix in, long rows, long columns) {
    long high = in.down == 1 && columns >= 4 ? rows / 4 * 4 : 0;
    for (long i = 0; i < high; i += 4)
        for (long next = 0; next < columns; next += 4) {
            long j = min(next, columns - 4);
            Four x[4];
            for (long n = 0; n < 4; n++) x[n] = *(Four *)submatrix(in, i, j + n).at;
            for (long round = 0; round < 2; round++) {  // two perfect shuffles transpose them
                Four a = x[0], b = x[1], c = x[2], d = x[3];
                Shuffle low = {0, 4, 1, 5}, up = {2, 6, 3, 7};
                x[0] = __builtin_shuffle(a, c, low), x[1] = __builtin_shuffle(a, c, up);
                x[2] = __builtin_shuffle(b, d, low), x[3] = __builtin_shuffle(b, d, up);
            }
            for (long n = 0; n < 4; n++) *(Four *)(out + (i + n) * down + j) = x[n];
        }
    for (long i = high; i < rows; i++)
        for (long j = 0; j < columns; j++) out[i * down + j] = *submatrix(in, i, j).at;
}
