/* QEMU's RISC-V virt, in supervisor mode over OpenSBI. */
#include "test.h"

enum { VALID = 1, READABLE = 2, WRITABLE = 4, ACCESSED_DIRTY = 0xc0, SSTATUS_SIE = 2 };
enum { SBI_HART_STATE = 0x48534d, SBI_RESET = 0x53525354 };

const uintptr_t direct_map = 0xffffffc000000000;
const uint64_t ram_start = 0x80000000, device_page = 0x10000000; /* the UART */
const uint32_t table_levels = 3;

extern uint64_t boot_table[512];
static uint64_t first_hart;

uintptr_t *root_table(void) { return boot_table; }
uintptr_t table_entry(uint64_t frame) { return frame >> 2 | VALID; }
uint64_t entry_frame(uintptr_t entry) { return entry >> 10 << 12; }

uintptr_t page_entry(uint64_t frame, uint32_t access) {
    return table_entry(frame) | READABLE | ACCESSED_DIRTY | (access == FW_READ_ONLY ? 0 : WRITABLE);
}

/* The library follows each new page with sfence.vma on every hart. */
void publish_entries(void) { __atomic_thread_fence(__ATOMIC_RELEASE); }

void set_interrupts(bool unmasked) {
    if (unmasked) __asm__ volatile("csrsi sstatus, %0" : : "i"(SSTATUS_SIE) : "memory");
    else __asm__ volatile("csrci sstatus, %0" : : "i"(SSTATUS_SIE) : "memory");
}

bool interrupts_unmasked(void) {
    uint64_t status;
    __asm__ volatile("csrr %0, sstatus" : "=r"(status));
    return status & SSTATUS_SIE;
}

/* Calls the first function of an SBI extension. */
static void sbi(uint64_t extension, uint64_t first, uint64_t second) {
    __asm__ volatile("mv a7, %0; li a6, 0; mv a0, %1; mv a1, %2; ecall"
                     :
                     : "r"(extension), "r"(first), "r"(second)
                     : "a0", "a1", "a6", "a7", "memory");
}

void start_second_cpu(void) { sbi(SBI_HART_STATE, !first_hart, ram_start + 2 * MIB); }

void serial_write(const char *text, size_t length) {
    while (length-- > 0) *(volatile char *)(direct_map + device_page) = *text++;
}

void machine_exit(bool success) {
    for (;;) sbi(SBI_RESET, 0, !success);
}

void on_trap(void) { CHECK(!"a trap"); }

/* OpenSBI has the first 2 MiB, and the kernel the next. */
void kernel_main(uint64_t hart) {
    fw_region regions[] = {{ram_start, RAM_BYTES, FW_USABLE, 0},
                           {ram_start, 4 * MIB, FW_RESERVED, 0}};
    first_hart = hart;
    first_cpu_main(regions, COUNT(regions));
}
