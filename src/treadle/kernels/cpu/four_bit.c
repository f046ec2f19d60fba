// Decoding 4-bit weights in one pass. The result is in bf16 if BF16 is defined, and otherwise in fp32.

#include <string.h>

#include "bf16.h"

enum { LANES = 16, LARGE = 1 << 16 };  // with fewer than LARGE weights, starting threads costs more than it saves

typedef unsigned Words __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));

#ifdef BF16
typedef Bf16 Stored;
typedef unsigned short Halves __attribute__((vector_size(2 * LANES)));
#else
typedef float Stored;
#endif

// Write the first `count` of the 16 weights whose codes these bytes hold. `values` has the weight of each code.
static inline void look_up(Floats values, const unsigned char *codes, Stored *out, long count) {
    static const Words shifts = {4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
    unsigned word[2] = {0, 0};
    memcpy(word, codes, count / 2);
    unsigned a = word[0], b = word[1];
    Words spread = {a, a, a, a, a, a, a, a, b, b, b, b, b, b, b, b};
    Floats weights = __builtin_shuffle(values, spread >> shifts);  // which uses only an index's low four bits
#ifdef BF16
    Halves halves = __builtin_convertvector((Words)weights >> 16, Halves);
    memcpy(out, &halves, count * sizeof(Stored));
#else
    memcpy(out, &weights, count * sizeof(Stored));
#endif
}

// `codes` has rows of `row_bytes`. `scales`, and `zeros` if `has_zeros`, have a value for each block of each row.
void decode(
    unsigned char *codes, float *scales, float *zeros, float *levels, Stored *out,
    long rows, long row_bytes, long blocks, long block, long has_zeros
) {
    Floats table;
    memcpy(&table, levels, sizeof(table));
#pragma omp parallel for if (rows * blocks * block > LARGE)
    for (long row = 0; row < rows; row++) {
        for (long column = 0; column < blocks; column++) {
            long at = row * blocks + column;
            Floats values = (has_zeros ? table - zeros[at] : table) * scales[at];
#ifdef BF16
            Words bits = (Words)values;
            Words rounded = bits + 0x7fff + (bits >> 16 & 1);  // to nearest, ties to even
            values = (Floats)(rounded | ((Words)(values != values) & 0x7fc00000));
#endif
            const unsigned char *own = codes + row * row_bytes + column * block / 2;
            long j = 0;
            for (; j + LANES <= block; j += LANES) look_up(values, own + j / 2, out + at * block + j, LANES);
            if (j < block) look_up(values, own + j / 2, out + at * block + j, block - j);
        }
    }
}
