/* A C compiler may call these even in freestanding code. The library has private copies. */
#include <stddef.h>
#include <stdint.h>

void *memmove(void *to, const void *from, size_t length) {
    unsigned char *target = to;
    const unsigned char *source = from;
    if ((uintptr_t)to < (uintptr_t)from)
        for (size_t at = 0; at < length; at++) target[at] = source[at];
    else
        while (length-- > 0) target[length] = source[length];
    return to;
}

void *memcpy(void *to, const void *from, size_t length) { return memmove(to, from, length); }

void *memset(void *to, int byte, size_t length) {
    unsigned char *target = to;
    while (length-- > 0) *target++ = byte;
    return to;
}

int memcmp(const void *left, const void *right, size_t length) {
    for (const unsigned char *a = left, *b = right; length-- > 0; a++, b++)
        if (*a != *b) return *a - *b;
    return 0;
}
