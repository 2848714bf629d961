/* Two tasks that allocate through FreeRTOS and through the C library, on one heap. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "FreeRTOS.h"
#include "framewright_board.h"
#include "task.h"

void assertion_failed(const char *file, int line) {
    printf("assertion failed at %s:%d\n", file, line);
    _exit(1);
}

static void print(const char *text, size_t length) { write(2, text, length); }

static void worker(void *name) {
    static int finished;
    for (size_t size = 1; size <= 2000; size++) {
        char *message = pvPortMalloc(size), *copy = malloc(size);
        configASSERT(message != NULL && copy != NULL);
        memcpy(copy, memset(message, *(char *)name, size), size);
        taskYIELD();
        configASSERT(memcmp(message, copy, size) == 0);
        vPortFree(message);
        free(copy);
    }
    vTaskSuspendAll(); /* `printf` has no lock of its own here. */
    printf("%s is done, with %u bytes free\n", (char *)name, xPortGetFreeHeapSize());
    if (++finished == 2) _exit(!fw_board_validate());
    xTaskResumeAll();
    vTaskDelete(NULL);
}

int main(void) {
    fw_board_set_hooks(&(fw_board_hooks){.print = print});
    BaseType_t ping = xTaskCreate(worker, "ping", 512, "ping", 1, NULL);
    BaseType_t pong = xTaskCreate(worker, "pong", 512, "pong", 1, NULL);
    configASSERT(ping == pdPASS && pong == pdPASS);
    vTaskStartScheduler();
    return 1;
}
