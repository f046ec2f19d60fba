// e^x to within two units in the last place, in a form that the compiler turns into vector code. NaN stays NaN.
// Below -64 it returns 0, so that multiplying by it gives no subnormal number: some processors are very slow on those.
static inline float exponential(float x) {
    float y = x > 88 ? 88 : x < -64 ? -64 : x;
    // The addition rounds x / ln 2 to an integer n.
    union { float number; unsigned bits; } power = {y * 1.44269504f + 0x1.8p23f};
    float n = power.number - 0x1.8p23f, r = y - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    float high = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    power.bits = (power.bits + 127) << 23;
    return x < -64 ? 0 : (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * high)))) * power.number;
}
