// What the decoding kernels share: many dot products at once, each summed in the lanes of a vector of its own.

#include <immintrin.h>

#include "bf16.h"
#include "tile.h"

typedef int Lanes __attribute__((vector_size(4 * LANES)));
typedef unsigned short Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

static inline long rounded_up(long size, long step) { return step * ceil_div(size, step); }

// Return LANES elements of a row of fp32 or bf16, from element `d` on, in fp32.
static inline Vector whole_lanes(const char *row, long d, long item_size) {
    if (item_size == 4) return *(Vector *)(row + 4 * d);
#if LANES == 16 && defined __AVX512F__  // gcc would convert half a vector at a time
    return (Vector)((Lanes)_mm512_cvtepu16_epi32(*(__m256i_u *)(row + 2 * d)) << 16);
#elif LANES == 8
    return (Vector)((Lanes)_mm256_cvtepu16_epi32(*(__m128i_u *)(row + 2 * d)) << 16);
#else
    return (Vector)(__builtin_convertvector(*(Halves *)(row + 2 * d), Lanes) << 16);
#endif
}

// Do the same where the row may end, after `size` elements. The rest are zeros.
static Vector last_lanes(const char *row, long d, long size, long item_size) {
    char padded[sizeof(Vector)] __attribute__((aligned(64))) = {};
    if (d < size) memcpy(padded, row + d * item_size, (size - d) * item_size);
    return whole_lanes(padded, 0, item_size);
}

// Convert a row to fp32, and pad it with zeros to `width`. Its vectors are written `step` vectors apart.
static inline void read_row(Vector *out, long step, const char *row, long size, long width, long item_size) {
    long d = 0;
    for (; d + LANES <= size; d += LANES, out += step) *out = whole_lanes(row, d, item_size);
    for (; d < width; d += LANES, out += step) *out = last_lanes(row, d, size, item_size);
}

// Return a vector whose lane i is the sum of the lanes of `sums[i]`, which it overwrites. `count` is a constant:
// LANES, or half of it.
static inline __attribute__((always_inline)) Vector lane_sums(Vector *sums, int count) {
    Lanes lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) lane[i] = i;
#pragma GCC unroll 4
    for (int level = 1; level <= 4; level++) {  // a loop that the compiler can count, and so unroll
        int step = count >> level;
        Lanes side = ((lane & step) != 0) & LANES;  // which of two vectors a lane takes its sum from
#pragma GCC unroll 8
        for (int i = 0; i < step; i++)
            sums[i] = __builtin_shuffle(sums[i], sums[i + step], side + lane) +
                      __builtin_shuffle(sums[i], sums[i + step], side + (lane ^ step));
    }
    return count == LANES ? sums[0] : sums[0] + __builtin_shuffle(sums[0], lane ^ count);
}
