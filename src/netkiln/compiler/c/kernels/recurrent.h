/* One direction of an RNN, a GRU or an LSTM, along one sequence. One worker does it all: threads share a batch.
 *
 * Operands: the output; the input's product with its weights, as floats [step][gate][padded]; the weights; the state,
 * as floats [hidden, cell][padded], which is read and written; and two int32, the length and whether to run backwards.
 * The weights are [gate][block][bias, then each hidden value][within the block], then an LSTM's three rows of
 * peepholes. Gates are in ONNX's order. Scratch holds a row of floats for each gate, and one more.
 */
#ifndef NK_RECURRENT_H
#define NK_RECURRENT_H

#include "functions.h"

#define NK_WIDEST_PANEL 64

typedef struct {
    nk_type out_type, weight_type;
    int gates; /* 1 is an RNN, 3 a GRU and 4 an LSTM */
    int steps, hidden;
    int padded, block; /* each a multiple of the next, and the block of 16 */
    ptrdiff_t out_step, in_step;
    nk_function gate, candidate, output;
    float clip;     /* of what the gates and the candidate take; 0 is none */
    int reset_last; /* a GRU resets after its product */
    int peepholes;
    int coupled; /* an LSTM forgets what it does not take in */
} nk_recurrent_layer;

/* The biases plus the weights times `values`, for these gates. */
NK_INLINE void nk_recur(const nk_recurrent_layer *l, float *sums, const char *weights, const float *values,
                        nk_range gates) {
    const int vectors = l->block / NK_LANES;
    NK_ROLLED for (ptrdiff_t at = gates.first * l->padded; at < gates.last * l->padded; at += l->block) {
        const char *const panel = weights + at * (l->hidden + 1) * nk_size(l->weight_type);
        nk_vec sum[NK_WIDEST_PANEL / NK_LANES];
        NK_UNROLL for (int v = 0; v < vectors; v++) sum[v] = nk_splat(0.0f);
        NK_UNROLL_TWICE for (ptrdiff_t k = 0; k < l->hidden; k++) {
            NK_UNROLL for (int v = 0; v < vectors; v++) {
                const nk_vec w = nk_load(l->weight_type, panel, (k + 1) * l->block + v * NK_LANES, 1, NK_LANES);
                sum[v] = nk_fma(nk_splat(values[k]), w, sum[v]);
            }
        }
        NK_UNROLL for (int v = 0; v < vectors; v++) {
            const nk_vec bias = nk_load(l->weight_type, panel, v * NK_LANES, 1, NK_LANES);
            nk_store_floats(sums + at + v * NK_LANES, nk_add(sum[v], bias));
        }
    }
}

NK_INLINE nk_vec nk_fire(const nk_recurrent_layer *l, const nk_function *f, nk_vec x) {
    return nk_apply(f, l->clip > 0.0f ? nk_clamp(x, -l->clip, l->clip) : x);
}

/* What one vector of a gate takes, from the input and from the state. */
NK_INLINE nk_vec nk_both(const nk_recurrent_layer *l, const float *in, const float *sums, int gate) {
    return nk_add(nk_load_floats(in + gate * l->padded), nk_load_floats(sums + gate * l->padded));
}

/* These give one vector of the next hidden state. */
NK_INLINE nk_vec nk_gru(const nk_recurrent_layer *l, const float *in, const float *sums, const float *hidden) {
    const nk_vec kept = nk_fire(l, &l->gate, nk_both(l, in, sums, 0));
    const nk_vec reset = l->reset_last ? nk_fire(l, &l->gate, nk_both(l, in, sums, 1)) : nk_splat(1.0f);
    const nk_vec sum = nk_fma(reset, nk_load_floats(sums + 2 * l->padded), nk_load_floats(in + 2 * l->padded));
    return nk_fma(kept, nk_load_floats(hidden), nk_mul(nk_sub(nk_splat(1.0f), kept), nk_fire(l, &l->candidate, sum)));
}

NK_INLINE nk_vec nk_lstm_gate(const nk_recurrent_layer *l, const float *in, const float *sums, const char *peepholes,
                              int gate, nk_vec cell) {
    nk_vec sum = nk_both(l, in, sums, gate);
    if (l->peepholes) sum = nk_fma(nk_load(l->weight_type, peepholes, gate * l->padded, 1, NK_LANES), cell, sum);
    return nk_fire(l, &l->gate, sum);
}

NK_INLINE nk_vec nk_lstm(const nk_recurrent_layer *l, const float *in, const float *sums, const char *peepholes,
                         float *cells) {
    const nk_vec old = nk_load_floats(cells), taken = nk_lstm_gate(l, in, sums, peepholes, 0, old);
    const nk_vec kept = l->coupled ? nk_sub(nk_splat(1.0f), taken) : nk_lstm_gate(l, in, sums, peepholes, 2, old);
    const nk_vec cell = nk_fma(kept, old, nk_mul(taken, nk_fire(l, &l->candidate, nk_both(l, in, sums, 3))));
    nk_store_floats(cells, cell);
    return nk_mul(nk_lstm_gate(l, in, sums, peepholes, 1, cell), nk_apply(&l->output, cell));
}

NK_INLINE void nk_time_step(const nk_recurrent_layer *l, const float *in, const char *weights, float *state,
                            float *sums) {
    const int resets_first = l->gates == 3 && !l->reset_last;
    nk_recur(l, sums, weights, state, (nk_range){0, l->gates - resets_first});
    if (resets_first) {
        float *const reset = sums + 3 * l->padded;
        NK_ROLLED for (int i = 0; i < l->hidden; i += NK_LANES) {
            const nk_vec gate = nk_fire(l, &l->gate, nk_both(l, in + i, sums + i, 1));
            nk_store_floats(reset + i, nk_mul(gate, nk_load_floats(state + i)));
        }
        nk_recur(l, sums, weights, reset, (nk_range){2, 3});
    }
    const ptrdiff_t size = nk_size(l->weight_type), peepholes = (ptrdiff_t)l->gates * l->padded * (l->hidden + 1);
    NK_ROLLED for (int i = 0; i < l->hidden; i += NK_LANES) {
        nk_vec next;
        if (l->gates == 4) next = nk_lstm(l, in + i, sums + i, weights + (peepholes + i) * size, state + l->padded + i);
        else if (l->gates == 3) next = nk_gru(l, in + i, sums + i, state + i);
        else next = nk_fire(l, &l->gate, nk_both(l, in + i, sums + i, 0));
        nk_store_floats(state + i, next);
    }
}

NK_INLINE void nk_recurrent(const nk_recurrent_layer *l, const nk_task *task) {
    if (task->worker) return;
    const float *const in = (const float *)(void *)task->operand[1];
    float *const state = (float *)(void *)task->operand[3];
    const int32_t *const course = (const int32_t *)(void *)task->operand[4], length = course[0];
    const int lanes = nk_width(l->hidden);
    NK_ROLLED for (int step = 0; step < l->steps; step++) {
        const int t = course[1] && step < length ? length - 1 - step : step;
        if (t < length) nk_time_step(l, in + t * l->in_step, task->operand[2], state, (float *)(void *)task->scratch);
        NK_ROLLED for (ptrdiff_t next = 0; next < l->hidden; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->hidden);
            const nk_vec v = t < length ? nk_load_floats(state + i) : nk_splat(0.0f);
            nk_store(l->out_type, task->operand[0], t * l->out_step + i, 1, lanes, v);
        }
    }
}

#endif
