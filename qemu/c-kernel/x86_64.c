/* The PC in 64-bit mode. */
#include "pc.h"

const uint32_t table_levels = 4;

/* x86_64.S */
struct trap enter_user_mode(uintptr_t pc, uintptr_t argument, uint32_t *kernel_stack);

uintptr_t map_apic(void) { return DIRECT_MAP + device_page; }

struct trap run_user(uintptr_t pc, uintptr_t argument) {
    static uint32_t task[26];
    static uint64_t segments[6] = {0, 0x00af9b000000ffff, 0x00affb000000ffff, 0x00cff3000000ffff};
    static uint64_t gates[PAGE_FAULT + 1][2];
    const uint64_t base = (uintptr_t)task;
    segments[4] = (sizeof task - 1) | (base & 0xffffff) << 16 | 0x89ull << 40 | (base >> 24) << 56;
    segments[5] = base >> 32;
    for (int vector = INVALID_OPCODE; vector <= PAGE_FAULT; vector += PAGE_FAULT - INVALID_OPCODE) {
        const uint64_t entry = (uintptr_t)(vector == PAGE_FAULT ? user_page_fault : user_call);
        gates[vector][0] = (entry & 0xffff) | 8 << 16 | 0x8eull << 40 | (entry >> 16) << 48;
        gates[vector][1] = entry >> 32;
    }
    struct table_pointer gdt = {sizeof segments - 1, segments}, idt = {sizeof gates - 1, gates}, none = {0, NULL};
    __asm__ volatile("lgdt %0; lidt %1; ltr %w2" : : "m"(gdt), "m"(idt), "r"(0x20) : "memory");
    struct trap trap = enter_user_mode(pc, argument, &task[1]);
    __asm__ volatile("lidt %0" : : "m"(none));
    return decode_trap(trap.address, trap.access);
}
