/* The PVH entry point: from 32-bit mode, with the start info in ebx, to kernel_main. */
#include "kernel.h"

#define PHYSICAL(symbol) ((symbol) - KERNEL_OFFSET)
#define PRESENT_WRITABLE 3
#define HUGE_PAGE 0x80

.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18 /* name size, value size, XEN_ELFNOTE_PHYS32_ENTRY */
    .asciz "Xen"
    .quad PHYSICAL(start)

.section .text.boot, "ax"
.code32
.global start
start:
    cli
    cld
    mov $PHYSICAL(boot_root_table), %eax
    mov %eax, %cr3
    mov $0x20, %eax /* CR4: PAE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx /* EFER: long mode, no-execute */
    rdmsr
    or $0x900, %eax
    wrmsr
    mov $0x80010011, %eax /* CR0: paging, write protection, protected mode */
    mov %eax, %cr0
    lgdt PHYSICAL(low_gdt_pointer)
    ljmp $8, $PHYSICAL(1f)

.code64
1:  movabs $2f, %rax
    jmp *%rax
2:  lgdt gdt_pointer(%rip)
    /* Without the identity map, a null pointer faults. */
    movq $0, boot_root_table(%rip)
    mov %cr3, %rax
    mov %rax, %cr3
    lea stack_top(%rip), %rsp
    mov %ebx, %edi
    call kernel_main

.data
.balign 4096
.global boot_root_table
boot_root_table:
    .quad PHYSICAL(direct_level_3) + PRESENT_WRITABLE /* the identity map, until the jump above */
    .fill 255, 8, 0
    .quad PHYSICAL(direct_level_3) + PRESENT_WRITABLE /* DIRECT_MAP */
    .fill 254, 8, 0
    .quad PHYSICAL(kernel_level_3) + PRESENT_WRITABLE
kernel_level_3:
    .fill 510, 8, 0
    .quad PHYSICAL(directories) + PRESENT_WRITABLE, 0 /* KERNEL_OFFSET */
direct_level_3:
    .irp gib, 0, 1, 2, 3
    .quad PHYSICAL(directories) + \gib * 4096 + PRESENT_WRITABLE
    .endr
    .fill 508, 8, 0
directories:
    .set page, 0
    .rept MAPPED_BYTES >> 21
    .quad page + HUGE_PAGE + PRESENT_WRITABLE
    .set page, page + 0x200000
    .endr

gdt:
    .quad 0, 0x00af9b000000ffff /* 64-bit code */
low_gdt_pointer:
    .word 15
    .long PHYSICAL(gdt)
gdt_pointer:
    .word 15
    .quad gdt

.bss
.balign 16
    .skip 64 * 1024
stack_top:
