/* Depthwise products, one at a time. This file also defines what the other targets' do.
 *
 * One nk_dot_taps adds `taps` rows of the window, at most NK_TAPS. nk_load_taps reads `count` channels at `at` in each
 * row, less NK_UNIT_OFFSET. They fill NK_TAP_VECTORS vectors of sums, and have NK_TAPS bytes of weights to a lane.
 */
#ifndef NK_TAPS_SCALAR_H
#define NK_TAPS_SCALAR_H

#define NK_TAPS 1
#define NK_TAP_VECTORS 1

typedef nk_ints nk_column;

NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    return nk_widen(rows[taps - 1] + at, count);
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return *from; }
NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    sums[0] += taps * values * weights;
}

#endif
