/* Starts the heaps of FreeRTOS and of newlib-nano afresh, on a range of any size. heap_5.c on one region
 * is heap_4.c, whose size is fixed when it is compiled. */

#include <errno.h>

#include "FreeRTOS.h"
#include "task.h"

/* In place of the scheduler's, which cost more. */
void vTaskSuspendAll(void) { __asm__ volatile("cpsid i" ::: "memory"); }

BaseType_t xTaskResumeAll(void) {
    __asm__ volatile("cpsie i" ::: "memory");
    return pdFALSE;
}

void start_freertos(uint8_t *start, size_t size) {
    vPortHeapResetState();
    vPortDefineHeapRegions((HeapRegion_t[]){{start, size}, {NULL, 0}});
}

extern void *__malloc_free_list, *__malloc_sbrk_start;
static uint8_t *next, *end;

void *_sbrk(ptrdiff_t more) {
    if (more > end - next) return errno = ENOMEM, (void *)-1;
    return (next += more) - more;
}

void start_newlib(uint8_t *start, size_t size) {
    __malloc_free_list = __malloc_sbrk_start = NULL;
    next = start, end = start + size;
}
