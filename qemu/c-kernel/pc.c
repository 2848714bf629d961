/* QEMU's PC, in either mode. The entry point, the map, the serial port and exit are the starter's. */
#include "pc.h"

enum { PRESENT = 1, WRITABLE = 2, UNCACHED = 0x18, ACCESSED_DIRTY = 0x60 };

#define NO_EXECUTE (sizeof(uintptr_t) == 8 ? (uint64_t)1 << 63 : 0)

const uintptr_t direct_map = DIRECT_MAP;
const uint64_t ram_start = 0, device_page = 0xfee00000; /* the APIC */

volatile bool second_cpu_is_up;

uintptr_t *root_table(void) { return boot_root_table; }
uintptr_t table_entry(uint64_t frame) { return frame | PRESENT | WRITABLE; }
uint64_t entry_frame(uintptr_t entry) { return entry & 0x000ffffffffff000; }

uintptr_t page_entry(uint64_t frame, uint32_t access) {
    return frame | PRESENT | ACCESSED_DIRTY | NO_EXECUTE |
           (access == FW_READ_ONLY ? 0 : WRITABLE) | (access == FW_DEVICE ? UNCACHED : 0);
}

void publish_entries(void) { __atomic_thread_fence(__ATOMIC_RELEASE); }

void set_interrupts(bool unmasked) {
    if (unmasked) __asm__ volatile("sti" ::: "memory");
    else __asm__ volatile("cli" ::: "memory");
}

bool interrupts_unmasked(void) {
    uintptr_t flags;
    __asm__ volatile("pushf; pop %0" : "=r"(flags));
    return flags & 0x200;
}

void start_second_cpu(void) {
    enum { INIT_ALL_OTHERS = 0xc4500, START_ALL_OTHERS = 0xc4600 };
    volatile uint32_t *command = (uint32_t *)(map_apic() + 0x300);
    memcpy((void *)(DIRECT_MAP + START_PAGE), trampoline, trampoline_end - trampoline);
    /* The trampoline needs the identity map. */
    boot_root_table[0] = boot_root_table[(DIRECT_MAP >> (12 + INDEX_BITS * (table_levels - 1))) % ENTRIES];
    *command = INIT_ALL_OTHERS;
    while (!second_cpu_is_up) *command = START_ALL_OTHERS | START_PAGE / PAGE;
    boot_root_table[0] = 0;
    uintptr_t root;
    __asm__ volatile("mov %%cr3, %0; mov %0, %%cr3" : "=r"(root) : : "memory");
}

struct trap decode_trap(uintptr_t address, uintptr_t code) {
    enum { IS_WRITE = 2, IS_FETCH = 16 };
    if (code == 0) return (struct trap){0, 0};
    return (struct trap){address, code & IS_FETCH ? FW_PROT_EXEC : code & IS_WRITE ? FW_PROT_WRITE : FW_PROT_READ};
}

void kernel_main(uint32_t start_info) {
    static fw_region regions[32];
    /* Masks both legacy interrupt controllers: there is no interrupt table. */
    __asm__ volatile("outb %0, $0x21; outb %0, $0xa1" : : "a"((uint8_t)0xff));
    size_t count = memory_map(start_info, regions, COUNT(regions));
    /* The starter keeps frame 0 back, and a test needs it. */
    for (fw_region *region = regions; region < regions + count; region++)
        if (region->start == 0 && region->kind == FW_RESERVED)
            region->start = PAGE, region->size -= PAGE;
    first_cpu_main(regions, count);
}
