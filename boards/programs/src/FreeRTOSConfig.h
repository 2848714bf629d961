/* The least that compiles. Every check of the heap's is off. */
#pragma once

#define configTICK_TYPE_WIDTH_IN_BITS TICK_TYPE_WIDTH_32_BITS
#define configUSE_PREEMPTION 1
#define configUSE_IDLE_HOOK 0
#define configUSE_TICK_HOOK 0
#define configMAX_PRIORITIES 1
#define configMINIMAL_STACK_SIZE 128
#define configENABLE_MPU 0
