/* Start-up for a Cortex-M or an RV32 core, and semihosting. */
#include <stdint.h>

#include "board.h"

#if __has_include(<picolibc.h>)
#include <picolibc.h>
#include <picotls.h>
#endif

extern char data[], data_end[], data_in_flash[], thread_locals[], end[], _estack[];
extern void (*constructors[])(void), (*constructors_end[])(void);
int main(void);

static void semihost(uintptr_t operation, uintptr_t argument) {
#ifdef __riscv
    __asm__ volatile("mv a0, %0; mv a1, %1; .balign 16; .option push; .option norvc; slli x0, x0, 31; ebreak; srai x0, x0, 7; .option pop"
                     : : "r"(operation), "r"(argument) : "a0", "a1", "memory");
#else
    __asm__ volatile("mov r0, %0; mov r1, %1; bkpt 0xab" : : "r"(operation), "r"(argument) : "r0", "r1", "memory");
#endif
}

void write_text(const char *text, size_t length) {
    enum { WRITE_CHARACTER = 3 };
    while (length-- > 0) semihost(WRITE_CHARACTER, (uintptr_t)text++);
}

void print(const char *text) {
    for (; *text; text++) write_text(text, 1);
}

void print_number(const char *before, long value) {
    print(before);
    if (value < 0) print("-"), value = -value;
    if (value >= 10) print_number("", value / 10);
    write_text(&"0123456789"[value % 10], 1);
}

void finish(int line) {
    enum { EXIT = 0x18, SUCCESS = 0x20026, FAILURE = 0x20023 };
    if (line != 0) print_number("the check failed on line ", line);
    print(line == 0 ? "finished\n" : "\n");
    for (;;) semihost(EXIT, line == 0 ? SUCCESS : FAILURE);
}

__attribute__((aligned(4))) void trap(void) {
    print("trapped\n");
    finish(__LINE__);
}

void run(void) {
    for (volatile char *at = data; at < end; at++) *at = at < data_end ? data_in_flash[at - data] : 0;
#ifdef PICOLIBC_TLS
    _set_tls(thread_locals);
#endif
    for (void (**constructor)(void) = constructors; constructor < constructors_end; constructor++) (*constructor)();
    finish(main());
}

#ifdef __riscv
__asm__(".section .vectors, \"ax\"\n.global reset\nreset: la sp, _estack; la t0, trap; csrw mtvec, t0; j run\n.text");

/* There is no C library. */
void *memset(void *to, int byte, size_t length) {
    for (volatile char *at = to; length-- > 0;) *at++ = byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t length) {
    for (size_t at = 0; at < length; at++) ((volatile char *)to)[at] = ((const char *)from)[at];
    return to;
}
#else
void reset(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* Turns the FPU on. */
#endif
    run();
}

__attribute__((weak, alias("trap"))) void SVCall(void), PendSV(void), SysTick(void);
__attribute__((section(".vectors"), used)) static void (*const vectors[16])(void) = {
    (void (*)(void))_estack, reset, trap, trap, [11] = SVCall, [14] = PendSV, SysTick};
#endif
