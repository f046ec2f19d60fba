// What the scans share: a pack's tokens cut into blocks, each within one segment. See `_Blocks` in scans/native.py.

#include <xmmintrin.h>

enum { BLOCK = 64 };  // the most tokens in a block

typedef struct {
    long start, length;
    long previous;  // the block before it on its path, or -1
    long saved;     // where the state after it is saved, or -1 if no block follows it
} Block;

// Make the calling thread treat subnormal numbers as 0, and return its earlier setting. A state that decays reaches
// them, and some processors are very slow on those.
static inline unsigned flush_subnormals(void) {
    unsigned earlier = _mm_getcsr();
    _mm_setcsr(earlier | 0x8040);
    return earlier;
}
