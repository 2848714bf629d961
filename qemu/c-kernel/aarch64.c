/* QEMU's AArch64 virt, at EL1. */
#include "test.h"

enum { VALID = 3, DEVICE = 4, READ_ONLY = 0x80, SHAREABLE_ACCESSED = 0x700, IRQ_MASKED = 0x80 };

#define NO_EXECUTE ((uint64_t)3 << 53) /* PXN and UXN */
#define PSCI_CPU_ON 0xc4000003
#define PSCI_SYSTEM_OFF 0x84000008

const uintptr_t direct_map = 0xffffff8000000000;
const uint64_t ram_start = 0x40000000, device_page = 0x09000000; /* the UART */
const uint32_t table_levels = 3;

extern uint64_t boot_table[512];

uintptr_t *root_table(void) { return boot_table; }
uintptr_t table_entry(uint64_t frame) { return frame | VALID; }
uint64_t entry_frame(uintptr_t entry) { return entry & 0x0000fffffffff000; }

uintptr_t page_entry(uint64_t frame, uint32_t access) {
    return frame | VALID | SHAREABLE_ACCESSED | NO_EXECUTE |
           (access == FW_READ_ONLY ? READ_ONLY : 0) | (access == FW_DEVICE ? DEVICE : 0);
}

void publish_entries(void) { __asm__ volatile("dsb ishst; isb" ::: "memory"); }

void set_interrupts(bool unmasked) {
    if (unmasked) __asm__ volatile("msr daifclr, 2" ::: "memory");
    else __asm__ volatile("msr daifset, 2" ::: "memory");
}

bool interrupts_unmasked(void) {
    uint64_t masks;
    __asm__ volatile("mrs %0, daif" : "=r"(masks));
    return !(masks & IRQ_MASKED);
}

static void psci(uint64_t function, uint64_t first, uint64_t second) {
    __asm__ volatile("mov x0, %0; mov x1, %1; mov x2, %2; hvc 0"
                     :
                     : "r"(function), "r"(first), "r"(second)
                     : "x0", "x1", "x2", "x3", "memory");
}

void start_second_cpu(void) { psci(PSCI_CPU_ON, 1, ram_start + 2 * MIB); }

void serial_write(const char *text, size_t length) {
    for (size_t at = 0; at < length; at++)
        *(volatile uint32_t *)(direct_map + device_page) = text[at];
}

/* PSCI passes no status on, so the runner goes by the last line. */
void machine_exit(bool success) {
    for ((void)success;;) psci(PSCI_SYSTEM_OFF, 0, 0);
}

void on_trap(void) { CHECK(!"an exception"); }

/* The device tree has the first 2 MiB, and the kernel the next. */
void kernel_main(void) {
    fw_region regions[] = {{ram_start, RAM_BYTES, FW_USABLE, 0},
                           {ram_start, 4 * MIB, FW_RESERVED, 0}};
    first_cpu_main(regions, COUNT(regions));
}
