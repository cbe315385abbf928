/* Prints a name that came from the model. For the programs: the library does not use it. */
#ifndef NK_PRINT_H
#define NK_PRINT_H

#include <stdio.h>

/* Control characters, of ASCII or from U+0080 to U+009F, would steer a terminal or start a line. They become `?`. */
static inline void nk_print_name(const char *name) {
    for (const unsigned char *c = (const unsigned char *)name; *c; c++) {
        const int is_wide = c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0;
        putchar(is_wide || *c < ' ' || *c == 127 ? '?' : *c);
        c += is_wide;
    }
}

#endif
