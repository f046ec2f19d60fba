// A bf16 number is the upper half of a float.

typedef unsigned short Half __attribute__((may_alias));
typedef union { float number; unsigned bits; } Word;

static inline float from_half(Half x) { return ((Word){.bits = (unsigned)x << 16}).number; }
static inline Half to_half(float x) {
    unsigned bits = ((Word){x}).bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and a tie to the even one
}
