// Mamba-1's scan. Each channel has a state s of `size` numbers, with a rate of decay for each:
//
//     s <- exp(dt rate) s + dt x b;  output = s . c + skip x
//
// A task is one tree's tokens in a panel of channels. The backward pass finds a block's states again from its first.

#include <stdlib.h>

#include "blocks.h"
#include "exponential.h"
#include "tile.h"

enum { STRIP = 16, PANEL = 256 };

typedef float Lanes[STRIP];
typedef struct {
    float *x, *dt, *b, *c;
    float *rates;   // [size, channels]
    float *skip;
    float *states;  // [saved blocks, size, channels]
    long channels, size;
} Inputs;

// The channels of one strip: `count` from `first`. Past them, the lanes of everything that is loaded are zero.
typedef struct { long first, count; } Strip;

#define EACH_LANE _Pragma("omp simd") for (long j = 0; j < STRIP; j++)

long panel_size(void) { return PANEL; }

static inline void load(float *lanes, const float *row, Strip strip) {
    if (strip.count == STRIP) memcpy(lanes, row + strip.first, sizeof(Lanes));
    else memcpy(memset(lanes, 0, sizeof(Lanes)), row + strip.first, 4 * strip.count);
}

static inline void store(float *row, const float *lanes, Strip strip) {
    if (strip.count == STRIP) memcpy(row + strip.first, lanes, sizeof(Lanes));
    else memcpy(row + strip.first, lanes, 4 * strip.count);
}

// Load a strip's rates, and the state with which a block starts.
static void load_start(Inputs in, Block *blocks, Block block, Strip strip, Lanes *rates, Lanes *state) {
    for (long n = 0; n < in.size; n++) {
        load(rates[n], in.rates + n * in.channels, strip);
        if (block.previous < 0) memset(state[n], 0, sizeof(Lanes));
        else load(state[n], in.states + (blocks[block.previous].saved * in.size + n) * in.channels, strip);
    }
}

static void forward_block(Inputs in, Block *blocks, Block block, Strip strip, float *output) {
    Lanes rates[in.size], state[in.size], skip, x, dt, out;
    load_start(in, blocks, block, strip, rates, state);
    load(skip, in.skip, strip);
    for (long token = block.start; token < block.start + block.length; token++) {
        load(x, in.x + token * in.channels, strip);
        load(dt, in.dt + token * in.channels, strip);
        EACH_LANE out[j] = skip[j] * x[j];
        for (long n = 0; n < in.size; n++) {
            float b = in.b[token * in.size + n], c = in.c[token * in.size + n];
            EACH_LANE {
                state[n][j] = exponential(dt[j] * rates[n][j]) * state[n][j] + dt[j] * x[j] * b;
                out[j] += state[n][j] * c;
            }
        }
        store(output + token * in.channels, out, strip);
    }
    if (block.saved < 0) return;
    for (long n = 0; n < in.size; n++) store(in.states + (block.saved * in.size + n) * in.channels, state[n], strip);
}

// The blocks from `trees[i]` to `trees[i + 1]` follow none outside that range.
void channel_scan_forward(
    float *x, float *dt, float *b, float *c, float *rates, float *skip, float *states, float *output,
    long channels, long size, Block *blocks, long *trees, long tree_count
) {
    Inputs in = {x, dt, b, c, rates, skip, states, channels, size};
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (long tree = 0; tree < tree_count; tree++)
        for (long panel = 0; panel < channels; panel += PANEL) {
            unsigned setting = flush_subnormals();
            for (long index = trees[tree]; index < trees[tree + 1]; index++)
                for (long first = panel; first < min(panel + PANEL, channels); first += STRIP)
                    forward_block(in, blocks, blocks[index], (Strip){first, min(STRIP, channels - first)}, output);
            _mm_setcsr(setting);
        }
}

typedef struct {
    float *output, *x, *dt;
    float *states;  // as the saved states
    float *rates;   // one tree's
    Lanes *b, *c;   // [BLOCK, size]: one block's, summed over the strips of a panel
} Gradients;

// `states` and `decays` have room for those of each token of a block, and for the first state.
static void backward_block(
    Inputs in, Block *blocks, Block block, Strip strip, Gradients grad, Lanes *states, Lanes *decays
) {
    long size = in.size;
    Lanes rates[size], grad_state[size], grad_rates[size], skip, x, dt, grad_output, grad_input, grad_dt;
    load_start(in, blocks, block, strip, rates, states);
    load(skip, in.skip, strip);
    for (long t = 0; t < block.length; t++) {
        long token = block.start + t;
        load(x, in.x + token * in.channels, strip);
        load(dt, in.dt + token * in.channels, strip);
        for (long n = 0, at = t * size; n < size; n++, at++) EACH_LANE {
            decays[at][j] = exponential(dt[j] * rates[n][j]);
            states[at + size][j] = decays[at][j] * states[at][j] + dt[j] * x[j] * in.b[token * size + n];
        }
    }
    for (long n = 0; n < size; n++) {
        load(grad_rates[n], grad.rates + n * in.channels, strip);
        if (block.saved < 0) memset(grad_state[n], 0, sizeof(Lanes));
        else load(grad_state[n], grad.states + (block.saved * size + n) * in.channels, strip);
    }
    for (long t = block.length - 1; t >= 0; t--) {
        long token = block.start + t;
        load(x, in.x + token * in.channels, strip);
        load(dt, in.dt + token * in.channels, strip);
        load(grad_output, grad.output + token * in.channels, strip);
        EACH_LANE grad_input[j] = grad_dt[j] = 0;
        for (long n = 0, at = t * size; n < size; n++, at++) {
            float b = in.b[token * size + n], c = in.c[token * size + n];
            EACH_LANE {
                float whole = grad_state[n][j] + c * grad_output[j];
                grad.c[at][j] += states[at + size][j] * grad_output[j];
                grad.b[at][j] += whole * dt[j] * x[j];
                grad_input[j] += whole * b;
                grad_state[n][j] = whole * decays[at][j];
                float grad_log = grad_state[n][j] * states[at][j];
                grad_dt[j] += grad_log * rates[n][j];
                grad_rates[n][j] += grad_log * dt[j];
            }
        }
        EACH_LANE grad_dt[j] += grad_input[j] * x[j];
        EACH_LANE grad_input[j] = grad_input[j] * dt[j] + skip[j] * grad_output[j];
        store(grad.dt + token * in.channels, grad_dt, strip);
        store(grad.x + token * in.channels, grad_input, strip);
    }
    for (long n = 0; n < size; n++) {
        store(grad.rates + n * in.channels, grad_rates[n], strip);
        if (block.previous < 0) continue;
        float *earlier = grad.states + (blocks[block.previous].saved * size + n) * in.channels + strip.first;
        for (long j = 0; j < strip.count; j++) earlier[j] += grad_state[n][j];
    }
}

static inline float sum(const float *lanes) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (long j = 0; j < STRIP; j++) total += lanes[j];
    return total;
}

// `grad_b` and `grad_c` are [panels, tokens, size]. `grad_rates`, [trees, size, channels], and `grad_states` must be 0.
void channel_scan_backward(
    float *x, float *dt, float *b, float *c, float *rates, float *skip, float *states, float *grad_output,
    float *grad_x, float *grad_dt, float *grad_b, float *grad_c, float *grad_rates, float *grad_states,
    long tokens, long channels, long size, Block *blocks, long *trees, long tree_count
) {
    Inputs in = {x, dt, b, c, rates, skip, states, channels, size};
    long part = (BLOCK + 1) * size;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (long tree = 0; tree < tree_count; tree++)
        for (long panel = 0; panel < channels; panel += PANEL) {
            unsigned setting = flush_subnormals();
            Lanes *work = aligned_alloc(64, 4 * part * sizeof(Lanes));
            float *own_rates = grad_rates + tree * size * channels;
            Gradients grad = {grad_output, grad_x, grad_dt, grad_states, own_rates, work, work + part};
            for (long index = trees[tree + 1] - 1; index >= trees[tree]; index--) {
                Block block = blocks[index];
                memset(work, 0, 2 * part * sizeof(Lanes));
                for (long first = panel; first < min(panel + PANEL, channels); first += STRIP) {
                    Strip strip = {first, min(STRIP, channels - first)};
                    backward_block(in, blocks, block, strip, grad, work + 2 * part, work + 3 * part);
                }
                long start = (panel / PANEL * tokens + block.start) * size;
                for (long at = 0; at < block.length * size; at++) {
                    grad_b[start + at] = sum(grad.b[at]);
                    grad_c[start + at] = sum(grad.c[at]);
                }
            }
            free(work);
            _mm_setcsr(setting);
        }
}
