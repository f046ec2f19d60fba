// What the decoding kernels share: many dot products at once, each summed in the lanes of a vector of its own.

#include "tile.h"

typedef int Lanes __attribute__((vector_size(4 * LANES)));

// Return a vector whose lane i is the sum of the lanes of `sums[i]`. There are LANES of them, and they are overwritten.
static inline __attribute__((always_inline)) Vector lane_sums(Vector *sums) {
    Lanes lane;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) lane[i] = i;
#pragma GCC unroll 4
    for (int step = LANES / 2; step; step /= 2) {
        Lanes side = ((lane & step) != 0) & LANES;  // which of two vectors a lane takes its sum from
#pragma GCC unroll 8
        for (int i = 0; i < step; i++)
            sums[i] = __builtin_shuffle(sums[i], sums[i + step], side + lane) +
                      __builtin_shuffle(sums[i], sums[i + step], side + (lane ^ step));
    }
    return sums[0];
}
