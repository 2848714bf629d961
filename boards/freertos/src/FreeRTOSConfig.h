/* Turns on every setting that concerns the heap. */
#pragma once

#include <stddef.h>

#define configCPU_CLOCK_HZ 16000000
#define configTICK_RATE_HZ 1000
#define configTICK_TYPE_WIDTH_IN_BITS TICK_TYPE_WIDTH_32_BITS
#define configUSE_PREEMPTION 1
#define configUSE_IDLE_HOOK 0
#define configUSE_TICK_HOOK 0
#define configMAX_PRIORITIES 3
#define configMINIMAL_STACK_SIZE 160
#define configENABLE_MPU 0
#define configCHECK_HANDLER_INSTALLATION 0
#define configUSE_TIMERS 1
#define configTIMER_TASK_PRIORITY 2
#define configTIMER_QUEUE_LENGTH 2
#define configTIMER_TASK_STACK_DEPTH configMINIMAL_STACK_SIZE
#define configMAX_SYSCALL_INTERRUPT_PRIORITY 0x40
#define INCLUDE_xTaskGetCurrentTaskHandle 1
#define INCLUDE_vTaskDelay 1
#define INCLUDE_vTaskDelete 1

/* As cortex-m-rt names them. */
#define PendSV_Handler PendSV
#define SVC_Handler SVCall
#define SysTick_Handler SysTick
#define xPortPendSVHandler PendSV
#define vPortSVCHandler SVCall
#define xPortSysTickHandler SysTick

/* What the hooks and macros below have heard. */
extern struct heard {
    int failures, assertions;
    void *allocated, *freed;
    size_t allocated_size, freed_size;
} heard;

#ifndef configTOTAL_HEAP_SIZE
#define configTOTAL_HEAP_SIZE 1024 /* of heap_4.c */
#endif
#define configHEAP_CLEAR_MEMORY_ON_FREE 1
#define configUSE_MALLOC_FAILED_HOOK 1
#define configASSERT(condition) do { if (!(condition)) heard.assertions++; } while (0)
#define traceMALLOC(block, size) (heard.allocated = (block), heard.allocated_size = (size))
#define traceFREE(block, size) (heard.freed = (block), heard.freed_size = (size))
