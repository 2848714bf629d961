/* The checks and the tasks of boards/freertos, on a heap that only FreeRTOSConfig.h or vPortDefineHeapRegions gives RAM. */
#include <stdlib.h>

#include "FreeRTOS.h"
#include "board.h"

int check_settings(void);
_Noreturn void run_tasks(void);

#ifndef PEER
#include <framewright_board.h>

static void on_misuse(int kind, void *address) { (void)kind, (void)address; }
#endif

uint8_t ucHeap[configTOTAL_HEAP_SIZE] __attribute__((aligned(8)));

#if configFRAMEWRIGHT_HEAP == 5
void define_regions(void) {
    vPortDefineHeapRegions((HeapRegion_t[]){{ucHeap, sizeof ucHeap}, {NULL, 0}});
}
#endif

int main(void) {
#if configFRAMEWRIGHT_HEAP == 5
    define_regions();
#endif
#ifndef PEER
    fw_board_set_hooks(&(fw_board_hooks){.misuse = on_misuse});
#endif
#ifdef WITH_MALLOC
    /* The heap has the RAM of both allocators, and either name takes from it. */
    size_t all = xPortGetFreeHeapSize();
    CHECK(malloc(4000) != NULL && pvPortMalloc(2000) != NULL && xPortGetFreeHeapSize() == all - 6000);
    print("it heeds the settings\n");
    run_tasks();
#endif
    uint8_t *block = pvPortMalloc(8);
    CHECK(((size_t)(block - ucHeap) < sizeof ucHeap) == (configAPPLICATION_ALLOCATED_HEAP == 1 || configFRAMEWRIGHT_HEAP == 5));
    CHECK(xPortGetFreeHeapSize() < sizeof ucHeap && xPortGetFreeHeapSize() > sizeof ucHeap * 9 / 10);
    vPortFree(block);
    vPortHeapResetState();
#if configFRAMEWRIGHT_HEAP == 5
    define_regions();
#endif
    int line = check_settings();
    if (line != 0) finish(line);
    print("it heeds the settings\n");
    run_tasks();
}
