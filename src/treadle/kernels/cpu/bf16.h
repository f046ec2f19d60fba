// Conversions between fp32 and bf16, which is the upper half of an fp32 number.

typedef unsigned short Bf16 __attribute__((may_alias));
typedef union { float number; unsigned bits; } Word;

static inline float from_bf16(Bf16 x) { return ((Word){.bits = (unsigned)x << 16}).number; }
static inline Bf16 to_bf16(float x) {
    unsigned bits = ((Word){x}).bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // round to nearest, ties to even
}
