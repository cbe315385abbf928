/* The integer layer's types on targets that have vectors. portable/integer.h describes them. */
#ifndef NK_INTEGER_TYPES_H
#define NK_INTEGER_TYPES_H

#include "../kernels/base.h"

typedef int32_t nk_ints __attribute__((vector_size(4 * NK_LANES)));
typedef uint32_t nk_words __attribute__((vector_size(4 * NK_LANES)));
typedef int16_t nk_shorts __attribute__((vector_size(4 * NK_LANES)));
typedef uint8_t nk_bytes __attribute__((vector_size(4 * NK_LANES)));

NK_INLINE nk_ints nk_less(nk_ints a, nk_ints b) { return a < b; }

/* Up to eight bytes, as the low ones of a number. */
NK_INLINE uint64_t nk_load_few(const void *from, int count) {
    uint64_t bytes = 0;
    memcpy(&bytes, from, (size_t)count);
    return bytes;
}

#endif
