/* FreeRTOS's memory calls on framewright's firmware heap. Compile it with the kernel, in place of
 * heap_N.c, so that it sees the project's FreeRTOSConfig.h. The heap is that of libframewright_board.a,
 * or in a Rust program the one that `export_c_calls!` names. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* As the kernel's own files do, so that an MPU port does not wrap these calls. */
#define MPU_WRAPPERS_INCLUDED_FROM_API_FILE
#include "FreeRTOS.h"
#include "task.h"
#undef MPU_WRAPPERS_INCLUDED_FROM_API_FILE

#include "framewright_board.h"

#if configSUPPORT_DYNAMIC_ALLOCATION == 0
#error heap_framewright.c needs configSUPPORT_DYNAMIC_ALLOCATION
#endif

#ifndef configHEAP_CLEAR_MEMORY_ON_FREE
#define configHEAP_CLEAR_MEMORY_ON_FREE 0
#endif

/* Older kernels do not declare it. */
void vApplicationMallocFailedHook(void);

/* 4: the heap gets ucHeap, as in heap_4.c. 5: it gets what vPortDefineHeapRegions or the program gives it. */
#ifndef configFRAMEWRIGHT_HEAP
#ifdef configTOTAL_HEAP_SIZE
#define configFRAMEWRIGHT_HEAP 4
#else
#define configFRAMEWRIGHT_HEAP 5
#endif
#endif

#if configFRAMEWRIGHT_HEAP == 4
#if configAPPLICATION_ALLOCATED_HEAP == 1
extern uint8_t ucHeap[configTOTAL_HEAP_SIZE];
#else
PRIVILEGED_DATA static uint8_t ucHeap[configTOTAL_HEAP_SIZE];
#endif

/* The archive calls this when the heap starts. A Rust program does not, and so the linker drops the array. */
void fw_board_start_freertos(void);
void fw_board_start_freertos(void) {
    (void)fw_board_add_ram(ucHeap, sizeof ucHeap);
}
#endif

/* Reports name the caller of these functions, and its task. */
#if FW_BOARD_DEBUG
#define BLAME(block, caller) fw_board_blame(block, caller)
#define CALLER __builtin_return_address(0)

#if INCLUDE_xTaskGetCurrentTaskHandle == 1 || configUSE_RECURSIVE_MUTEXES == 1
/* The archive calls this unless there is a task_id hook. */
uintptr_t fw_board_freertos_task(void);
uintptr_t fw_board_freertos_task(void) {
    return (uintptr_t)xTaskGetCurrentTaskHandle();
}
#endif
#else
#define BLAME(block, caller) (void)(caller)
#define CALLER NULL
#endif

/* The heap has a lock of its own. The scheduler is suspended for these, and for the trace macros. */
PRIVILEGED_DATA static size_t allocations, frees;
/* If so, the regions may be defined again. */
PRIVILEGED_DATA static bool was_reset;

void *pvPortMalloc(size_t size) {
    void *block;

    vTaskSuspendAll();
    block = size == 0 ? NULL : fw_board_alloc(portBYTE_ALIGNMENT, size);
    BLAME(block, CALLER);
    allocations += block != NULL;
    traceMALLOC(block, fw_board_block_size(block));
    (void)xTaskResumeAll();

#if configUSE_MALLOC_FAILED_HOOK == 1
    if (block == NULL) vApplicationMallocFailedHook();
#endif
    return block;
}

void *pvPortCalloc(size_t count, size_t size) {
    void *block;

    if (count != 0 && size > SIZE_MAX / count) return NULL;
    block = pvPortMalloc(count * size);
    BLAME(block, CALLER);
    return block == NULL ? NULL : memset(block, 0, count * size);
}

void vPortFree(void *block) {
    size_t size;

    if (block == NULL) return;
    size = fw_board_block_size(block);
    if (size == 0) {
        /* The heap names the fault, and stops the program or tells its hook. An assertion seldom returns,
         * so a report of the debug library comes before it. */
        if (FW_BOARD_DEBUG) fw_board_free(block);
        configASSERT(size != 0);
        if (!FW_BOARD_DEBUG) fw_board_free(block);
        return;
    }
#if configHEAP_CLEAR_MEMORY_ON_FREE == 1
    memset(block, 0, size);
#endif

    vTaskSuspendAll();
    traceFREE(block, size);
    fw_board_free(block);
    BLAME(block, CALLER);
    frees++;
    (void)xTaskResumeAll();
}

size_t xPortGetFreeHeapSize(void) {
    return fw_board_free_bytes();
}

size_t xPortGetMinimumEverFreeHeapSize(void) {
    return fw_board_least_free_bytes();
}

void xPortResetHeapMinimumEverFreeHeapSize(void) {
    fw_board_reset_peak();
}

void vPortGetHeapStats(HeapStats_t *stats) {
    vTaskSuspendAll();
    stats->xNumberOfFreeBlocks =
        fw_board_holes(&stats->xSizeOfSmallestFreeBlockInBytes, &stats->xSizeOfLargestFreeBlockInBytes);
    stats->xAvailableHeapSpaceInBytes = fw_board_free_bytes();
    stats->xMinimumEverFreeBytesRemaining = fw_board_least_free_bytes();
    stats->xNumberOfSuccessfulAllocations = allocations;
    stats->xNumberOfSuccessfulFrees = frees;
    (void)xTaskResumeAll();
}

/* In any order. The list ends at a size of 0. */
void vPortDefineHeapRegions(const HeapRegion_t *const regions) {
    const HeapRegion_t *region;

    for (region = regions; region->xSizeInBytes > 0; region++) {
        bool is_added = fw_board_add_ram(region->pucStartAddress, region->xSizeInBytes);
        configASSERT(is_added || was_reset);
        (void)is_added;
    }
    configASSERT(region != regions);
}

/* Only heap_1.c has anything to do here. */
void vPortInitialiseBlocks(void) {}

/* Live blocks stay, as with heap_3.c, since Rust and the C library have theirs in the same heap.
 * A block has no header, so nothing tells which of them pvPortMalloc gave out. */
void vPortHeapResetState(void) {
    allocations = frees = 0;
    was_reset = true;
    fw_board_reset_peak();
}
