/* Start-up, and output and exit through semihosting. */
#include <stdint.h>
#include <string.h>
#include <unistd.h>

extern char _estack[], _sdata[], _edata[], _sidata[], _sbss[], _ebss[];
void vPortSVCHandler(void), xPortPendSVHandler(void), xPortSysTickHandler(void);
int main(void);

static void semihost(uintptr_t operation, uintptr_t argument) {
    __asm__ volatile("mov r0, %0; mov r1, %1; bkpt 0xab" : : "r"(operation), "r"(argument) : "r0", "r1", "memory");
}

int _write(int file, const char *text, int length) {
    enum { WRITE_CHARACTER = 3 };
    (void)file;
    for (int at = 0; at < length; at++) semihost(WRITE_CHARACTER, (uintptr_t)&text[at]);
    return length;
}

void _exit(int status) {
    enum { EXIT = 0x18, SUCCESS = 0x20026, FAILURE = 0x20023 };
    for (;;) semihost(EXIT, status == 0 ? SUCCESS : FAILURE);
}

static void fault(void) {
    _write(2, "hard fault\n", 11);
    _exit(1);
}

void reset(void) {
    memcpy(_sdata, _sidata, _edata - _sdata);
    memset(_sbss, 0, _ebss - _sbss);
    _exit(main());
}

__attribute__((section(".vectors"), used)) static void (*const vectors[16])(void) = {
    (void (*)(void))_estack, reset, fault, fault, [11] = vPortSVCHandler, [14] = xPortPendSVHandler, xPortSysTickHandler};
