/* Lets a failed malloc set picolibc's errno, and is empty with any other C library. That errno is thread-local,
 * and newlib has a plain variable of the same name, so the archive cannot name it and link with both. */
#if __has_include(<picolibc.h>)
#include <errno.h>

/* Weak, since every target that links the heap may compile this file. */
int *fw_board_errno(void);
__attribute__((weak)) int *fw_board_errno(void) {
    return &errno;
}
#else
/* ISO C forbids an empty file. */
typedef int fw_board_no_errno;
#endif
