/* Products of 8-bit values through pairs of shorts, which cannot saturate. portable/dot.h and taps.h define
 * each function. The integer layer supplies:
 *   nk_widen_weights    2 * NK_LANES int8 as shorts
 *   nk_interleave_pair  `count` bytes from each of two rows, as one pair to a lane; nk_interleave_one, from one row
 *   nk_dot_shorts       adds the products of the first `count` members of each lane's pairs
 */
#ifndef NK_DOT_H
#define NK_DOT_H

typedef int16_t nk_unit;
#define NK_UNIT_OFFSET 0
#define NK_DEPTH 2

typedef nk_pair nk_pixel;
typedef nk_shorts nk_weights;
NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) { return nk_load_pair(from); }
NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return nk_widen_weights(from); }
NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) { return nk_dot_pair(sum, pixel, weights); }

#define NK_TAPS 2
#define NK_TAP_VECTORS 1

typedef nk_ints nk_column;

NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    return (nk_ints)(taps == 1 ? nk_interleave_one(rows[0] + at, count)
                               : nk_interleave_pair(rows[0] + at, rows[1] + at, count));
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return (nk_ints)nk_widen_weights(from); }

NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    sums[0] = nk_dot_shorts(sums[0], (nk_shorts)values, (nk_shorts)weights, taps);
}

#endif
