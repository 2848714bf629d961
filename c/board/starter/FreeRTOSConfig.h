#define configCPU_CLOCK_HZ 25000000
#define configTICK_RATE_HZ 1000
#define configUSE_PREEMPTION 1
#define configMAX_PRIORITIES 4
#define configMINIMAL_STACK_SIZE 128
#define configTICK_TYPE_WIDTH_IN_BITS TICK_TYPE_WIDTH_32_BITS
#define configUSE_IDLE_HOOK 0
#define configUSE_TICK_HOOK 0
#define configUSE_MUTEXES 1
#define configMAX_SYSCALL_INTERRUPT_PRIORITY 0x40
/* No `ucHeap`: the heap is the RAM that board.ld leaves. */
#define configFRAMEWRIGHT_HEAP 5
#define INCLUDE_vTaskDelete 1
#define INCLUDE_vTaskDelay 1
#define INCLUDE_xTaskGetCurrentTaskHandle 1

void assertion_failed(const char *file, int line);
#define configASSERT(x) do { if (!(x)) assertion_failed(__FILE__, __LINE__); } while (0)
