// A matrix product of bf16 factors, with sums in fp32. Each matrix is stored in bf16 or fp32, and a factor in fp32 is
// rounded as it is read. The processor multiplies pairs: two neighbours along the depth, which fill one float's place.
// No sum depends on the number of threads.

#include <immintrin.h>

#include "bf16.h"
#include "grid.h"

enum { TALL = 2 * ROWS };                                   // a tile's rows: AVX-512 has 32 registers
enum { HIGH = 8 * TALL, WIDE = 18 * COLUMNS, DEEP = 288 };  // a block's rows, columns and pairs
enum { FEW = 64 };                                          // rows, for which the operands change places

typedef unsigned Pair __attribute__((may_alias));
typedef unsigned Pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    char *at;
    long down, across, size;  // the strides, and the bytes of a number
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

static inline __attribute__((always_inline)) void fetch(Stored row, long count) {
    for (long at = 0; at < count * row.size; at += 64) __builtin_prefetch(row.at + at);
}

// `count` numbers of a row in bf16, and then zeros up to `length`.
static inline void narrow(Half *restrict out, Stored row, long count, long length) {
    long j = 0;
    if (row.size == 2 && row.across == 1) memcpy(out, row.at, 2 * (j = count));
#ifdef __AVX512BF16__
    for (; row.across == 1 && j + 16 <= count; j += 16)
        _mm256_storeu_si256((void *)(out + j), (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps((float *)row.at + j)));
#endif
    for (; j < count; j++) out[j] = row.size == 2 ? *(Half *)part(row, 0, j).at : to_half(*(float *)part(row, 0, j).at);
    if (count < length) memset(out + count, 0, 2 * (length - count));
}

// Lay [depth, count] out as strips of `width` columns of pairs, with zeros up to a whole pair and a whole strip.
static inline __attribute__((always_inline)) void pack(float *out, Stored in, long depth, long count, long width) {
    long deep = pieces(depth, 2), wide = width * pieces(count, width);
    for (long j = 0; in.down == 1 && j < count; j += width) {
        float columns[COLUMNS][DEEP];
        for (long n = 0; n < width; n++) {
            fetch(flipped(part(in, 0, j + n + 2)), depth);
            narrow((Half *)columns[n], flipped(part(in, 0, j + n)), j + n < count ? depth : 0, 2 * deep);
        }
        copy(out + j * deep, width, (Matrix){columns[0], 1, DEEP}, deep, width);
    }
    for (long k = 0; in.down != 1 && k < deep; k++) {
        Half rows[2][WIDE];
        Pair both[WIDE];
        for (long n = 0; n < 2; n++) {
            fetch(part(in, 2 * k + n + 8, 0), count);
            narrow(rows[n], part(in, 2 * k + n, 0), 2 * k + n < depth ? count : 0, wide);
        }
        for (long j = 0; j < wide; j++) both[j] = rows[0][j] | (Pair)rows[1][j] << 16;
        for (long j = 0; j < wide; j += width) memcpy(out + j * deep + k * width, both + j, 4 * width);
    }
}

// A row of `out` becomes `sums`, plus a row of `before` if that is somewhere.
static inline __attribute__((always_inline)) void store(Stored out, Stored before, float *restrict sums, long count) {
    if (before.size == 4)
        for (long j = 0; j < count; j++) sums[j] += ((float *)before.at)[j * before.across];
    if (before.size == 2)
        for (long j = 0; j < count; j++) sums[j] += from_half(((Half *)before.at)[j * before.across]);
    if (out.size == 4)
        for (long j = 0; j < count; j++) ((float *)out.at)[j * out.across] = sums[j];
    else if (out.across != 1)
        for (long j = 0; j < count; j++) ((Half *)out.at)[j * out.across] = to_half(sums[j]);
    else
        narrow((Half *)out.at, (Stored){(char *)sums, 0, 1, 4}, count, count);
}

// One tile. `a` and `b` hold pairs.
static inline __attribute__((always_inline)) void multiply(
    Stored out, Stored before, Matrix a, const Pairs *b, long rows, long columns, long deep
) {
    Vector sums[TALL][2] = {};
    for (long i = 0; i < rows; i++) {
        Stored first = before.size ? before : out;
        __builtin_prefetch(part(first, i, 0).at), __builtin_prefetch(part(first, i, COLUMNS - 1).at);
    }
    for (long k = 0; k < deep; k++)
#pragma GCC unroll 12
        for (long i = 0; i < TALL; i++) {
            Pairs each = (Pairs){} + *(Pair *)from(a, i, k).at;
            sums[i][0] = dot(sums[i][0], each, b[2 * k]), sums[i][1] = dot(sums[i][1], each, b[2 * k + 1]);
        }
    float found[TALL][COLUMNS];
#pragma GCC unroll 12
    for (long i = 0; i < TALL; i++) ((Vector *)found[i])[0] = sums[i][0], ((Vector *)found[i])[1] = sums[i][1];
    for (long i = 0; i < rows; i++) {
        if (columns == COLUMNS) store(part(out, i, 0), part(before, i, 0), found[i], COLUMNS);  // the compiler sees it
        else store(part(out, i, 0), part(before, i, 0), found[i], columns);
    }
}

static void block(Stored out, Stored before, Stored a, float *strips, long rows, long columns, long depth) {
    long deep = pieces(depth, 2);
    float own[HIGH * DEEP] __attribute__((aligned(64)));
    bool by_rows = a.across == 1;  // which then need no transposition, and are copied a tile at a time
    if (!by_rows) pack(own, flipped(a), depth, rows, TALL);
    for (long i = 0; i < rows; i += TALL) {
        long tall = min(TALL, rows - i);
        for (long n = 0; by_rows && n < TALL; n++)
            narrow((Half *)(own + n * DEEP), part(a, i + n, 0), n < tall ? depth : 0, 2 * deep);
        for (long j = 0; j < columns; j += COLUMNS) {
            Stored c = part(out, i, j), old = part(before, i, j);
            Pairs *b = (Pairs *)(strips + j * deep);
            if (by_rows && j / COLUMNS < TALL) fetch(part(a, i + TALL + j / COLUMNS, 0), depth);
            if (by_rows) multiply(c, old, (Matrix){own, DEEP, 1}, b, tall, min(COLUMNS, columns - j), deep);
            else multiply(c, old, (Matrix){own + i * deep, 1, TALL}, b, tall, min(COLUMNS, columns - j), deep);
        }
    }
}

// Between blocks of the depth, the sums are in `sums`.
static void serial(Stored c, Stored sums, Stored a, Stored b, long rows, long columns, long depth, bool add) {
    float strips[DEEP * WIDE] __attribute__((aligned(64)));
    long deep = 2 * pieces(pieces(depth, 2), pieces(depth, 2 * DEEP));
    long wide = COLUMNS * pieces(pieces(columns, COLUMNS), pieces(columns, WIDE));
    for (long j = 0; j < columns; j += wide)
        for (long k = 0; k < depth; k += deep) {
            long count = min(wide, columns - j), now = min(deep, depth - k);
            Stored before = k ? sums : add ? c : (Stored){}, out = k + now < depth ? sums : c;
            pack(strips, part(b, k, j), now, count, COLUMNS);
            for (long i = 0; i < rows; i += HIGH)
                block(part(out, i, j), part(before, i, j), part(a, i, k), strips, min(HIGH, rows - i), count, now);
        }
}

static void parallel(Stored c, float *spare, Stored a, Stored b, long rows, long columns, long depth, bool add) {
    Stored sums = c.size == 4 ? c : (Stored){(char *)spare, columns, 1, 4};
#pragma omp parallel if (rows * columns * depth > 1 << 18)
    {
        Share my = share_of(rows, columns, TALL);
        Stored mine = part(c, my.i, my.j), left = part(a, my.i, 0), right = part(b, 0, my.j);
        if (my.rows > 0 && my.columns > 0)
            serial(mine, part(sums, my.i, my.j), left, right, my.rows, my.columns, depth, add);
    }
}

// [rows, depth] times [depth, columns], into or onto `total`. No size is 0. If `total` is in bf16 and the depth is over
// 2 x DEEP, `spare` has room for it in fp32.
void product(
    char *total, long total_down, long total_across, long total_size,
    char *left, long left_down, long left_across, long left_size,
    char *right, long right_down, long right_across, long right_size,
    float *spare, long rows, long columns, long depth, long add
) {
    Stored c = {total, total_down, total_across, total_size}, a = {left, left_down, left_across, left_size};
    Stored b = {right, right_down, right_across, right_size};
    if (rows <= FEW && columns > FEW && b.down == 1)  // as in decoding: the weight then needs no transposition
        parallel(flipped(c), spare, flipped(b), flipped(a), columns, rows, depth, add);
    else
        parallel(c, spare, a, b, rows, columns, depth, add);
}
