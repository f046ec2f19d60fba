// What the decoding kernels share: many dot products at once, each summed in the lanes of a vector of its own.

#include "bf16.h"
#include "tile.h"

typedef int Lanes __attribute__((vector_size(4 * LANES)));

static inline long rounded_up(long size, long step) { return step * ceil_div(size, step); }

// Convert a row of fp32 or bf16 to fp32, and pad it with zeros to `width`.
static inline void read_row(float *restrict out, const char *row, long size, long width, long item_size) {
    long d = 0;
    if (item_size == 4)
        for (; d + LANES <= size; d += LANES) *(Vector *)(out + d) = *(Vector *)(row + 4 * d);
    else
        for (; d + 2 * LANES <= size; d += 2 * LANES)
            for (long i = 0; i < 2 * LANES; i++) out[d + i] = from_bf16(((Bf16 *)row)[d + i]);
    for (; d < width; d++) out[d] = d >= size ? 0 : item_size == 4 ? ((float *)row)[d] : from_bf16(((Bf16 *)row)[d]);
}

// Return a vector whose lane i is the sum of the lanes of `sums[i]`, which it overwrites. `count` is a constant power
// of two, up to LANES.
static inline __attribute__((always_inline)) Vector lane_sums(Vector *sums, int count) {
    Lanes lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) lane[i] = i;
#pragma GCC unroll 4
    for (int step = count / 2; step; step /= 2) {
        Lanes side = ((lane & step) != 0) & LANES;  // which of two vectors a lane takes its sum from
#pragma GCC unroll 8
        for (int i = 0; i < step; i++)
            sums[i] = __builtin_shuffle(sums[i], sums[i + step], side + lane) +
                      __builtin_shuffle(sums[i], sums[i + step], side + (lane ^ step));
    }
#pragma GCC unroll 4
    for (int step = count; step < LANES; step *= 2) sums[0] += __builtin_shuffle(sums[0], lane ^ step);
    return sums[0];
}
