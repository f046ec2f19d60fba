// How threads divide a product's result: in the grid in which each has the least to copy.

#include <omp.h>

#include "tile.h"

typedef struct {
    long i, j, rows, columns;  // a size is 0 or less for a thread that has no work
} Share;

static inline Share share_of(long rows, long columns, long tile_rows) {
    long threads = omp_get_num_threads(), me = omp_get_thread_num(), side = 1;
    for (long n = 2; n <= threads && n * COLUMNS <= columns; n++)
        if (threads % n == 0 && rows * n / threads + columns / n < rows * side / threads + columns / side) side = n;
    long high = tile_rows * pieces(pieces(rows, tile_rows), threads / side), i = me / side * high;
    long wide = COLUMNS * pieces(pieces(columns, COLUMNS), side), j = me % side * wide;
    return (Share){i, j, min(high, rows - i), min(wide, columns - j)};
}
