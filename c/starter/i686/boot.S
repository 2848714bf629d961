/* The Multiboot entry point: from paging off, with the loader's information in ebx, to kernel_main. */
#include "kernel.h"

#define PHYSICAL(symbol) ((symbol) - KERNEL_OFFSET)
#define HUGE_PRESENT_WRITABLE 0x83

.section .text.boot, "ax"
.balign 4
    .long 0x1badb002, 3, -0x1badb002 - 3 /* magic; aligned modules and the memory map; checksum */

.global start
start:
    cld
    mov $PHYSICAL(boot_root_table), %eax
    mov %eax, %cr3
    mov $0x10, %eax /* CR4: pages of 4 MiB */
    mov %eax, %cr4
    mov $0x80010011, %eax /* CR0: paging, write protection, protected mode */
    mov %eax, %cr0
    lgdt gdt_pointer
    ljmp $8, $1f
1:  mov $16, %eax
    .irp segment, ds, es, ss
    mov %eax, %\segment
    .endr
    /* Without the identity map, a null pointer faults. */
    movl $0, boot_root_table
    mov %cr3, %eax
    mov %eax, %cr3
    mov $stack_top - 12, %esp
    xor %ebp, %ebp
    push %ebx
    call kernel_main

.data
.balign 4096
.global boot_root_table
boot_root_table:
    .long HUGE_PRESENT_WRITABLE /* the identity map, until the jump above */
    .fill (DIRECT_MAP >> 22) - 1, 4, 0
    .set page, 0
    .rept MAPPED_BYTES >> 22
    .long page + HUGE_PRESENT_WRITABLE
    .set page, page + 0x400000
    .endr
    .balign 4096, 0

gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff /* code and data */
gdt_pointer:
    .word 23
    .long gdt

.bss
.balign 16
    .skip 64 * 1024
stack_top:
