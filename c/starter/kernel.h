/* The layout of the address space, and what the kernel's files offer each other. */
#ifndef KERNEL_H
#define KERNEL_H

/* Physical address 0 is mapped at both: for the kernel's image, and for all other memory. MAPPED_BYTES
 * is how much of physical memory boot.S puts in the direct map. */
#ifdef __x86_64__
#define KERNEL_OFFSET 0xffffffff80000000
#define DIRECT_MAP 0xffff800000000000
#define MAPPED_BYTES 0x100000000
#else
#define KERNEL_OFFSET 0xc0000000
#define DIRECT_MAP KERNEL_OFFSET
/* That leaves the last 256 MiB of addresses for fw_vm_init. */
#define MAPPED_BYTES 0x30000000
#endif
/* The one usable page of the first MiB. Claim it to start the other CPUs there. */
#define START_PAGE 0x8000

#ifndef __ASSEMBLER__

#include <framewright.h>

/* boot.S, which calls kernel_main with the physical address of the loader's information. */
extern uintptr_t boot_root_table[];
void kernel_main(uint32_t start_info);

/* kernel.ld */
extern char kernel_start[], kernel_end[];

/* map.c: fills in the memory map, and returns its length, or 0 if there is none or no room. */
size_t memory_map(uint32_t start_info, fw_region *regions, size_t room);

/* pvh.c or multiboot.c: the same, of only what the loader lists. */
size_t loader_map(uint32_t start_info, fw_region *regions, size_t room);

static inline const void *mapped(uintptr_t address) { return (const void *)(DIRECT_MAP + address); }

static inline fw_region reserved(uint64_t start, uint64_t end) {
    return (fw_region){.start = start, .size = end - start, .kind = FW_RESERVED};
}

/* qemu.c */
void serial_write(const char *text, size_t length);
__attribute__((noreturn)) void machine_exit(bool success);

/* string.c */
void *memcpy(void *to, const void *from, size_t length);
void *memmove(void *to, const void *from, size_t length);
void *memset(void *to, int byte, size_t length);
int memcmp(const void *left, const void *right, size_t length);

#endif
#endif
