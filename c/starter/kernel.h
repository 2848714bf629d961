/* The layout of the address space, and what the kernel's files offer each other. */
#ifndef KERNEL_H
#define KERNEL_H

/* Physical address 0 is mapped at both: for the kernel's image, and for all other memory. */
#define KERNEL_OFFSET 0xffffffff80000000
#define DIRECT_MAP 0xffff800000000000
/* How much of physical memory boot.S puts in the direct map. */
#define MAPPED_BYTES 0x100000000
/* The one usable page of the first MiB. Claim it to start the other CPUs there. */
#define START_PAGE 0x8000

#ifndef __ASSEMBLER__

#include <framewright.h>

/* boot.S, which calls kernel_main with the physical address of PVH's start info. */
extern uint64_t boot_level_4[512];
void kernel_main(uint32_t start_info);

/* kernel.ld */
extern char kernel_start[], kernel_end[];

/* pvh.c: fills in the memory map, and returns its length, or 0 if there is none or no room. */
size_t pvh_regions(uint32_t start_info, fw_region *regions, size_t room);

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
