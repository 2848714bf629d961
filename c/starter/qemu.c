/* The serial port and the way out of QEMU. */
#include "kernel.h"

enum { COM1 = 0x3f8, LINE_STATUS = COM1 + 5, CAN_SEND = 0x20, DEBUG_EXIT = 0xf4 };

static uint8_t port_read(uint16_t port) {
    uint8_t value;
    __asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port));
    return value;
}

static void port_write(uint16_t port, uint8_t value) {
    __asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port));
}

void serial_write(const char *text, size_t length) {
    for (size_t at = 0; at < length; at++) {
        while (!(port_read(LINE_STATUS) & CAN_SEND)) continue;
        port_write(COM1, text[at]);
    }
}

/* QEMU exits with twice the value plus one: 33 or 35. */
void machine_exit(bool success) {
    port_write(DEBUG_EXIT, success ? 16 : 17);
    for (;;) __asm__ volatile("hlt");
}
