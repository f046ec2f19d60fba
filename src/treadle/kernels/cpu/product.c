// A matrix product in blocks that fit the caches, after Goto and van de Geijn. No sum depends on the number of threads.

#include "grid.h"

enum { DEEP = 288, HIGH = 24 * ROWS, WIDE = 768 };  // a block's depth, rows and columns
enum { FEW = 64 };                                  // rows or columns, for which the other operand is not copied

// Lay [depth, count] out as strips of `width` columns, each in the order in which a tile reads it.
static inline __attribute__((always_inline)) void pack(float *out, Matrix in, long depth, long count, long width) {
    long whole = in.across == 1 ? count / width * width : 0;
    for (long first = 0; first < depth; first += 8)  // a few rows at a time, which the processor can fetch ahead
        for (long j = 0; j < whole; j += width)
            for (long k = first; k < min(depth, first + 8); k++)
                memcpy(out + j * depth + k * width, from(in, k, j).at, width * sizeof(float));
    for (long j = whole; j < count; j += width) {
        if (count - j < width) memset(out + j * depth, 0, depth * width * sizeof(float));
        copy(out + j * depth, width, from(in, 0, j), depth, min(width, count - j));
    }
}

static void block(Matrix c, Matrix a, float *strips, long rows, long columns, long depth, bool add) {
    float own[HIGH * DEEP];
    pack(own, turned(a), depth, rows, ROWS);
    for (long j = 0; j < columns; j += COLUMNS)
        for (long i = 0; i < rows; i += ROWS) {
            Matrix left = {own + i * depth, 1, ROWS}, right = {strips + j * depth, COLUMNS, 1};
            tile(from(c, i, j), left, right, min(ROWS, rows - i), min(COLUMNS, columns - j), depth, add);
        }
}

// With few columns, a copy of `a` would not repay itself. Its rows are read where they lie, in long pieces.
static void thin(Matrix c, Matrix a, float *strips, long rows, long columns, long depth, bool add) {
    long whole = rows / ROWS * ROWS;
    for (long i = 0; i < whole; i += ROWS)
        for (long j = 0; j < columns; j += COLUMNS) {
            Matrix left = {from(a, i, 0).at, a.down, 1}, right = {strips + j * depth, COLUMNS, 1};
            tile(from(c, i, j), left, right, ROWS, min(COLUMNS, columns - j), depth, add);
        }
    block(from(c, whole, 0), from(a, whole, 0), strips, rows - whole, columns, depth, add);
}

static void serial(Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool add) {
    float strips[DEEP * WIDE] __attribute__((aligned(64)));
    bool few = columns <= FEW && a.across == 1;
    long deep = pieces(depth, pieces(depth, few ? 8 * DEEP : DEEP));
    for (long j = 0; j < columns; j += WIDE)
        for (long k = 0; k < depth; k += deep) {
            long wide = min(WIDE, columns - j), now = min(deep, depth - k);
            pack(strips, from(b, k, j), now, wide, COLUMNS);
            for (long i = 0; i < rows; i += HIGH)
                (few ? thin : block)(from(c, i, j), from(a, i, k), strips, min(HIGH, rows - i), wide, now, add || k);
        }
}

// [rows, depth] times [depth, columns], into or onto `total`. No size is 0.
void product(
    float *total, long total_down, long total_across,
    float *left, long left_down, long left_across,
    float *right, long right_down, long right_across,
    long rows, long columns, long depth, long add
) {
    Matrix c = {total, total_down, total_across}, a = {left, left_down, left_across};
    Matrix b = {right, right_down, right_across};
    if (rows <= FEW && columns > FEW && b.down == 1)  // as in decoding: the weight is then read where it lies
        return product(
            total, c.across, c.down, right, b.across, b.down, left, a.across, a.down, columns, rows, depth, add
        );
#pragma omp parallel if (rows * columns * depth > 1 << 18)
    {
        Share my = share_of(rows, columns, ROWS);
        if (my.rows > 0 && my.columns > 0)
            serial(from(c, my.i, my.j), from(a, my.i, 0), from(b, 0, my.j), my.rows, my.columns, depth, add);
    }
}
