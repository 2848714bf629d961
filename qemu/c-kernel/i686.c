/* The PC in 32-bit mode, with two levels of page tables. */
#include "pc.h"

const uint32_t table_levels = 2;

/* i686.S: returns the address of a page fault in the low half, and in the high half its error code or 0. */
uint64_t enter_user_mode(uintptr_t pc, uintptr_t argument, uint32_t *kernel_stack);

uintptr_t map_apic(void) {
    enum { HUGE_ENTRY = 0x80 };
    boot_root_table[device_page / HUGE_PAGE] = page_entry(device_page & -HUGE_PAGE, FW_DEVICE) | HUGE_ENTRY;
    return device_page;
}

struct trap run_user(uintptr_t pc, uintptr_t argument) {
    static uint32_t task[26] = {[2] = 16};
    static uint64_t segments[6] = {0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00cffb000000ffff, 0x00cff3000000ffff};
    static uint64_t gates[PAGE_FAULT + 1];
    const uint64_t base = (uintptr_t)task;
    segments[5] = (sizeof task - 1) | (base & 0xffffff) << 16 | 0x89ull << 40 | (base >> 24) << 56;
    for (int vector = INVALID_OPCODE; vector <= PAGE_FAULT; vector += PAGE_FAULT - INVALID_OPCODE) {
        const uint64_t entry = (uintptr_t)(vector == PAGE_FAULT ? user_page_fault : user_call);
        gates[vector] = (entry & 0xffff) | 8 << 16 | 0x8eull << 40 | (entry >> 16) << 48;
    }
    struct table_pointer gdt = {sizeof segments - 1, segments}, idt = {sizeof gates - 1, gates}, none = {0, NULL};
    __asm__ volatile("lgdt %0; lidt %1; ltr %w2" : : "m"(gdt), "m"(idt), "r"(0x28) : "memory");
    uint64_t trap = enter_user_mode(pc, argument, &task[1]);
    __asm__ volatile("lidt %0" : : "m"(none));
    return decode_trap(trap, trap >> 32);
}
