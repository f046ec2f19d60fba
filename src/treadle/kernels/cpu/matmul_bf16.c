// A matmul of bf16 operands that accumulates in fp32. Each matrix is stored in bf16 or fp32, and an fp32 operand is
// rounded as it is read. The processor multiplies pairs: two neighbours along the depth, which together take the space
// of one float. The result does not depend on the number of threads.

#include <immintrin.h>

#include "bf16.h"
#include "grid.h"

enum { TILE_ROWS = 2 * ROWS };  // AVX-512 has 32 registers
enum { BLOCK_ROWS = 8 * TILE_ROWS, BLOCK_COLUMNS = 18 * COLUMNS, BLOCK_DEPTH = 288 };  // the depth is in pairs
enum { FEW = 64 };  // with at most this many rows, the operands change places

typedef unsigned Pair __attribute__((may_alias));
typedef unsigned Pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    char *at;
    long down, across, size;  // the row and column strides, and the bytes of one element
} Stored;

static inline Stored flipped(Stored m) { return (Stored){m.at, m.across, m.down, m.size}; }
static inline Stored part(Stored m, long row, long column) {
    return (Stored){m.at + (row * m.down + column * m.across) * m.size, m.down, m.across, m.size};
}

static inline Vector dot(Vector sums, Pairs a, Pairs b) {
#if LANES == 16 && defined __AVX512BF16__
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    return sums + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000) + (Vector)(a << 16) * (Vector)(b << 16);
#endif
}

static inline __attribute__((always_inline)) void prefetch(Stored row, long count) {
    for (long at = 0; at < count * row.size; at += 64) __builtin_prefetch(row.at + at);
}

// Convert `count` elements of a row to bf16, and pad them with zeros to `length`.
static inline void row_to_bf16(Bf16 *restrict out, Stored row, long count, long length) {
    long j = 0;
    if (row.size == 2 && row.across == 1) memcpy(out, row.at, 2 * (j = count));
#ifdef __AVX512BF16__
    for (; row.across == 1 && j + 16 <= count; j += 16)
        _mm256_storeu_si256((void *)(out + j), (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps((float *)row.at + j)));
#endif
    for (; j < count; j++) out[j] = row.size == 2 ? *(Bf16 *)part(row, 0, j).at : to_bf16(*(float *)part(row, 0, j).at);
    if (count < length) memset(out + count, 0, 2 * (length - count));
}

// Pack [depth, count] into strips of `width` columns of pairs, padded with zeros to whole pairs and whole strips.
static inline __attribute__((always_inline)) void pack(float *out, Stored in, long depth, long count, long width) {
    long deep = ceil_div(depth, 2), wide = width * ceil_div(count, width);
    for (long j = 0; in.down == 1 && j < count; j += width) {
        float columns[COLUMNS][BLOCK_DEPTH];
        for (long n = 0; n < width; n++) {
            prefetch(flipped(part(in, 0, j + n + 2)), depth);
            row_to_bf16((Bf16 *)columns[n], flipped(part(in, 0, j + n)), j + n < count ? depth : 0, 2 * deep);
        }
        copy(out + j * deep, width, (Matrix){columns[0], 1, BLOCK_DEPTH}, deep, width);
    }
    for (long k = 0; in.down != 1 && k < deep; k++) {
        Bf16 rows[2][BLOCK_COLUMNS];
        Pair both[BLOCK_COLUMNS];
        for (long n = 0; n < 2; n++) {
            prefetch(part(in, 2 * k + n + 8, 0), count);
            row_to_bf16(rows[n], part(in, 2 * k + n, 0), 2 * k + n < depth ? count : 0, wide);
        }
        for (long j = 0; j < wide; j++) both[j] = rows[0][j] | (Pair)rows[1][j] << 16;
        for (long j = 0; j < wide; j += width) memcpy(out + j * deep + k * width, both + j, 4 * width);
    }
}

// Store `sums` in a row of `out`, plus the same row of `before` unless that is null.
static inline __attribute__((always_inline)) void store(Stored out, Stored before, float *restrict sums, long count) {
    if (before.size == 4)
        for (long j = 0; j < count; j++) sums[j] += ((float *)before.at)[j * before.across];
    if (before.size == 2)
        for (long j = 0; j < count; j++) sums[j] += from_bf16(((Bf16 *)before.at)[j * before.across]);
    if (out.size == 4)
        for (long j = 0; j < count; j++) ((float *)out.at)[j * out.across] = sums[j];
    else if (out.across != 1)
        for (long j = 0; j < count; j++) ((Bf16 *)out.at)[j * out.across] = to_bf16(sums[j]);
    else
        row_to_bf16((Bf16 *)out.at, (Stored){(char *)sums, 0, 1, 4}, count, count);
}

// Multiply one tile. `a` and `b` hold pairs.
static inline __attribute__((always_inline)) void multiply(
    Stored out, Stored before, Matrix a, const Pairs *b, long rows, long columns, long deep
) {
    Vector sums[TILE_ROWS][2] = {};
    for (long i = 0; i < rows; i++) {
        Stored first = before.size ? before : out;
        __builtin_prefetch(part(first, i, 0).at), __builtin_prefetch(part(first, i, COLUMNS - 1).at);
    }
    for (long k = 0; k < deep; k++)
#pragma GCC unroll 12
        for (long i = 0; i < TILE_ROWS; i++) {
            Pairs broadcast = (Pairs){} + *(Pair *)submatrix(a, i, k).at;
            sums[i][0] = dot(sums[i][0], broadcast, b[2 * k]), sums[i][1] = dot(sums[i][1], broadcast, b[2 * k + 1]);
        }
    float results[TILE_ROWS][COLUMNS];
#pragma GCC unroll 12
    for (long i = 0; i < TILE_ROWS; i++) ((Vector *)results[i])[0] = sums[i][0], ((Vector *)results[i])[1] = sums[i][1];
    for (long i = 0; i < rows; i++) {
        // A constant size lets the compiler specialise `store`.
        if (columns == COLUMNS) store(part(out, i, 0), part(before, i, 0), results[i], COLUMNS);
        else store(part(out, i, 0), part(before, i, 0), results[i], columns);
    }
}

static void block(Stored out, Stored before, Stored a, float *strips, long rows, long columns, long depth) {
    long deep = ceil_div(depth, 2);
    float packed[BLOCK_ROWS * BLOCK_DEPTH] __attribute__((aligned(64)));
    bool by_rows = a.across == 1;  // such rows need no transposition, and are copied a tile at a time
    if (!by_rows) pack(packed, flipped(a), depth, rows, TILE_ROWS);
    for (long i = 0; i < rows; i += TILE_ROWS) {
        long tall = min(TILE_ROWS, rows - i);
        for (long n = 0; by_rows && n < TILE_ROWS; n++)
            row_to_bf16((Bf16 *)(packed + n * BLOCK_DEPTH), part(a, i + n, 0), n < tall ? depth : 0, 2 * deep);
        for (long j = 0; j < columns; j += COLUMNS) {
            Stored c = part(out, i, j), old = part(before, i, j);
            Pairs *b = (Pairs *)(strips + j * deep);
            if (by_rows && j / COLUMNS < TILE_ROWS) prefetch(part(a, i + TILE_ROWS + j / COLUMNS, 0), depth);
            if (by_rows) multiply(c, old, (Matrix){packed, BLOCK_DEPTH, 1}, b, tall, min(COLUMNS, columns - j), deep);
            else multiply(c, old, (Matrix){packed + i * deep, 1, TILE_ROWS}, b, tall, min(COLUMNS, columns - j), deep);
        }
    }
}

// One thread's matmul. Between blocks of the depth, the partial sums are kept in `sums`.
static void serial(Stored c, Stored sums, Stored a, Stored b, long rows, long columns, long depth, bool add) {
    float strips[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
    long deep = 2 * ceil_div(ceil_div(depth, 2), ceil_div(depth, 2 * BLOCK_DEPTH));
    long wide = COLUMNS * ceil_div(ceil_div(columns, COLUMNS), ceil_div(columns, BLOCK_COLUMNS));
    for (long j = 0; j < columns; j += wide)
        for (long k = 0; k < depth; k += deep) {
            long count = min(wide, columns - j), this_depth = min(deep, depth - k);
            Stored before = k ? sums : add ? c : (Stored){}, out = k + this_depth < depth ? sums : c;
            pack(strips, part(b, k, j), this_depth, count, COLUMNS);
            for (long i = 0; i < rows; i += BLOCK_ROWS)
                block(
                    part(out, i, j), part(before, i, j), part(a, i, k), strips, min(BLOCK_ROWS, rows - i), count,
                    this_depth
                );
        }
}

static void parallel(Stored c, float *scratch, Stored a, Stored b, long rows, long columns, long depth, bool add) {
    Stored sums = c.size == 4 ? c : (Stored){(char *)scratch, columns, 1, 4};
#pragma omp parallel if (rows * columns * depth > 1 << 18)
    {
        ThreadBlock my = thread_block(rows, columns, TILE_ROWS);
        Stored mine = part(c, my.i, my.j), left = part(a, my.i, 0), right = part(b, 0, my.j);
        if (my.rows > 0 && my.columns > 0)
            serial(mine, part(sums, my.i, my.j), left, right, my.rows, my.columns, depth, add);
    }
}

// Multiply [rows, depth] by [depth, columns]. Write the result to `total`, or add it if `add`. No size may be 0. If
// `total` is in bf16 and the depth is over 2 x BLOCK_DEPTH, `scratch` must have room for it in fp32.
void matmul(
    char *total, long total_down, long total_across, long total_size,
    char *left, long left_down, long left_across, long left_size,
    char *right, long right_down, long right_across, long right_size,
    float *scratch, long rows, long columns, long depth, long add
) {
    Stored c = {total, total_down, total_across, total_size}, a = {left, left_down, left_across, left_size};
    Stored b = {right, right_down, right_across, right_size};
    if (rows <= FEW && columns > FEW && b.down == 1)  // as in decoding: this way the weight needs no transposition
        parallel(flipped(c), scratch, flipped(b), flipped(a), columns, rows, depth, add);
    else
        parallel(c, scratch, a, b, rows, columns, depth, add);
}
