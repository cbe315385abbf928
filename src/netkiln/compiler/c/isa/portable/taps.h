/* Depthwise products, one at a time. This file also defines what the other targets' do.
 *
 * One nk_dot_taps adds `taps` rows of the window, at most NK_TAPS. nk_load_taps reads `count` channels at `at` in each
 * row, less NK_UNIT_OFFSET. Their weights are NK_TAPS * NK_LANES bytes.
 */
#ifndef NK_TAPS_SCALAR_H
#define NK_TAPS_SCALAR_H

#define NK_TAPS 1

NK_INLINE nk_ints nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    return nk_widen(rows[taps - 1] + at, count);
}

NK_INLINE nk_ints nk_load_tap_weights(const int8_t *from) { return *from; }
NK_INLINE nk_ints nk_dot_taps(nk_ints sum, nk_ints values, nk_ints weights, int taps) {
    return sum + taps * values * weights;
}

#endif
