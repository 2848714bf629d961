/* What pc.c and the files of each mode offer each other. */
#include "kernel.h"
#include "test.h"

enum { INVALID_OPCODE = 6, PAGE_FAULT = 14 };

extern char trampoline[], trampoline_end[], user_page_fault[], user_call[];
/* The APIC's virtual address. */
uintptr_t map_apic(void);
/* `code` is that of a page fault, or 0 for a system call. */
struct trap decode_trap(uintptr_t address, uintptr_t code);

struct __attribute__((packed)) table_pointer {
    uint16_t limit;
    void *base;
};
