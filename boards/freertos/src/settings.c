/* Compiled once for each heap, so both must pass the same checks. */

#include <stdint.h>
#include <string.h>

#include "FreeRTOS.h"

#define CHECK(condition) do { if (!(condition)) return __LINE__; } while (0)

void define_regions(void);

/* Returns 0, or the line of the check that failed. The heap is empty. */
int check_settings(void) {
#if configFRAMEWRIGHT_HEAP != 5 /* heap_5.c lacks it. */
    vPortInitialiseBlocks();
#endif
    vPortFree(pvPortMalloc(1)); /* heap_4.c starts at its first request. */
    size_t all = xPortGetFreeHeapSize();
    heard = (struct heard){0};

    unsigned char *key = pvPortMalloc(100);
    size_t size = heard.allocated_size;
    CHECK(key != NULL && heard.allocated == key && size >= 100 && xPortGetFreeHeapSize() == all - size);
    char *wall = pvPortCalloc(10, 8);
    CHECK(wall != NULL && wall[0] == 0 && wall[79] == 0);
    size_t least = xPortGetFreeHeapSize();

    memset(key, 0xa5, 100);
    vPortFree(key);
    CHECK(heard.freed == key && heard.freed_size == size && memchr(key, 0xa5, 100) == NULL);

    HeapStats_t stats;
    vPortGetHeapStats(&stats);
    CHECK(stats.xAvailableHeapSpaceInBytes == least + size && stats.xMinimumEverFreeBytesRemaining == least);
    CHECK(stats.xNumberOfFreeBlocks == 2 && stats.xSizeOfSmallestFreeBlockInBytes == size);
    CHECK(stats.xSizeOfLargestFreeBlockInBytes == least);
    CHECK(stats.xNumberOfSuccessfulAllocations == 3 && stats.xNumberOfSuccessfulFrees == 2);
    CHECK(xPortGetMinimumEverFreeHeapSize() == least);
    xPortResetHeapMinimumEverFreeHeapSize();
    CHECK(xPortGetMinimumEverFreeHeapSize() == least + size);

    CHECK(pvPortCalloc(SIZE_MAX / 2 + 2, 2) == NULL && heard.failures == 0);
    CHECK(pvPortMalloc(all) == NULL && heard.failures == 1 && heard.allocated == NULL);
    CHECK(pvPortMalloc(0) == NULL && pvPortMalloc(SIZE_MAX) == NULL && heard.failures == 3);

    vPortFree(NULL);
    vPortFree(wall);
    CHECK(heard.assertions == 0 && heard.freed == wall);
    vPortFree(key);
    CHECK(heard.assertions > 0 && heard.freed == wall && xPortGetFreeHeapSize() == all);

    vPortHeapResetState();
#if configFRAMEWRIGHT_HEAP == 5
    define_regions();
#endif
    vPortFree(pvPortMalloc(100));
    vPortGetHeapStats(&stats);
    CHECK(stats.xNumberOfSuccessfulAllocations == 1 && stats.xNumberOfSuccessfulFrees == 1);
    CHECK(stats.xNumberOfFreeBlocks == 1 && stats.xMinimumEverFreeBytesRemaining == all - size);
    return 0;
}
