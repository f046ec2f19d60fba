// An fp32 matmul in blocks that fit the caches, after Goto and van de Geijn. The result does not depend on the number
// of threads.

#include "grid.h"

enum { BLOCK_DEPTH = 288, BLOCK_ROWS = 24 * ROWS, BLOCK_COLUMNS = 768 };
enum { FEW = 64 };  // with at most this many rows or columns, the other operand is not copied

// Pack [depth, count] into strips of `width` columns, each in the order in which a tile reads it.
static inline __attribute__((always_inline)) void pack(float *out, Matrix in, long depth, long count, long width) {
    long whole = in.across == 1 ? count / width * width : 0;
    for (long first = 0; first < depth; first += 8)  // a few rows at a time, which the processor can prefetch
        for (long j = 0; j < whole; j += width)
            for (long k = first; k < min(depth, first + 8); k++)
                memcpy(out + j * depth + k * width, submatrix(in, k, j).at, width * sizeof(float));
    for (long j = whole; j < count; j += width) {
        if (count - j < width) memset(out + j * depth, 0, depth * width * sizeof(float));
        copy(out + j * depth, width, submatrix(in, 0, j), depth, min(width, count - j));
    }
}

static void block(Matrix c, Matrix a, float *strips, long rows, long columns, long depth, bool add) {
    float packed[BLOCK_ROWS * BLOCK_DEPTH];
    pack(packed, transposed(a), depth, rows, ROWS);
    for (long j = 0; j < columns; j += COLUMNS)
        for (long i = 0; i < rows; i += ROWS) {
            Matrix left = {packed + i * depth, 1, ROWS}, right = {strips + j * depth, COLUMNS, 1};
            tile(submatrix(c, i, j), left, right, min(ROWS, rows - i), min(COLUMNS, columns - j), depth, add);
        }
}

// With few columns, packing `a` costs more than it saves, so its rows are read in place.
static void thin_block(Matrix c, Matrix a, float *strips, long rows, long columns, long depth, bool add) {
    long whole = rows / ROWS * ROWS;
    for (long i = 0; i < whole; i += ROWS)
        for (long j = 0; j < columns; j += COLUMNS) {
            Matrix left = {submatrix(a, i, 0).at, a.down, 1}, right = {strips + j * depth, COLUMNS, 1};
            tile(submatrix(c, i, j), left, right, ROWS, min(COLUMNS, columns - j), depth, add);
        }
    block(submatrix(c, whole, 0), submatrix(a, whole, 0), strips, rows - whole, columns, depth, add);
}

static void serial(Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool add) {
    float strips[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
    bool few = columns <= FEW && a.across == 1;
    long deep = ceil_div(depth, ceil_div(depth, few ? 8 * BLOCK_DEPTH : BLOCK_DEPTH));
    for (long j = 0; j < columns; j += BLOCK_COLUMNS)
        for (long k = 0; k < depth; k += deep) {
            long wide = min(BLOCK_COLUMNS, columns - j), this_depth = min(deep, depth - k);
            pack(strips, submatrix(b, k, j), this_depth, wide, COLUMNS);
            for (long i = 0; i < rows; i += BLOCK_ROWS)
                (few ? thin_block : block)(
                    submatrix(c, i, j), submatrix(a, i, k), strips, min(BLOCK_ROWS, rows - i), wide, this_depth,
                    add || k
                );
        }
}

// Multiply [rows, depth] by [depth, columns]. Write the result to `total`, or add it if `add`. No size may be 0.
void matmul(
    float *total, long total_down, long total_across,
    float *left, long left_down, long left_across,
    float *right, long right_down, long right_across,
    long rows, long columns, long depth, long add
) {
    Matrix c = {total, total_down, total_across}, a = {left, left_down, left_across};
    Matrix b = {right, right_down, right_across};
    if (rows <= FEW && columns > FEW && b.down == 1)  // as in decoding: transposed, so that the weight is read in place
        return matmul(
            total, c.across, c.down, right, b.across, b.down, left, a.across, a.down, columns, rows, depth, add
        );
#pragma omp parallel if (rows * columns * depth > 1 << 18)
    {
        ThreadBlock my = thread_block(rows, columns, ROWS);
        if (my.rows > 0 && my.columns > 0)
            serial(
                submatrix(c, my.i, my.j), submatrix(a, my.i, 0), submatrix(b, 0, my.j), my.rows, my.columns, depth, add
            );
    }
}
