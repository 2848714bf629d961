/* A C compiler calls these to divide 64-bit numbers. The library has private copies. */
#include <stdint.h>

uint64_t __udivmoddi4(uint64_t number, uint64_t divisor, uint64_t *remainder) {
    uint64_t rest = 0;
    /* The number's bits leave at the top, and the quotient's enter at the bottom. */
    for (int bit = 0; bit < 64; bit++) {
        rest = rest << 1 | number >> 63;
        number <<= 1;
        if (rest >= divisor) rest -= divisor, number |= 1;
    }
    if (remainder) *remainder = rest;
    return number;
}

uint64_t __udivdi3(uint64_t number, uint64_t divisor) { return __udivmoddi4(number, divisor, 0); }

uint64_t __umoddi3(uint64_t number, uint64_t divisor) {
    __udivmoddi4(number, divisor, &number);
    return number;
}
