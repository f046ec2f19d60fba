// How threads divide a matmul's output: into the grid that leaves each thread the least to copy.

#include <omp.h>

#include "tile.h"

typedef struct {
    long i, j, rows, columns;  // a size is 0 or less for a thread that has no work
} ThreadBlock;

// Return the calling thread's block of the output. `grid_columns` threads lie side by side.
static inline ThreadBlock thread_block(long rows, long columns, long tile_rows) {
    long threads = omp_get_num_threads(), thread = omp_get_thread_num(), grid_columns = 1;
    for (long n = 2; n <= threads && n * COLUMNS <= columns; n++)
        if (threads % n == 0 &&
            rows * n / threads + columns / n < rows * grid_columns / threads + columns / grid_columns)
            grid_columns = n;
    long height = tile_rows * ceil_div(ceil_div(rows, tile_rows), threads / grid_columns);
    long width = COLUMNS * ceil_div(ceil_div(columns, COLUMNS), grid_columns);
    long i = thread / grid_columns * height, j = thread % grid_columns * width;
    return (ThreadBlock){i, j, min(height, rows - i), min(width, columns - j)};
}
