# The PVH entry point: from 32-bit mode, with the start info in ebx, to `main` in 64-bit mode.

.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18                      # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad _start

.section .text.boot, "ax"
.code32
.global _start
_start:
    cli
    cld
    mov %ebx, %edi

    xor %ecx, %ecx                      # identity-map 4 GiB with 2 MiB pages
2:  mov %ecx, %eax
    shl $21, %eax
    or $0x83, %eax
    mov %eax, boot_directories(, %ecx, 8)
    inc %ecx
    cmp $2048, %ecx
    jne 2b
    .irp gib, 0, 1, 2, 3
    movl $boot_directories + \gib * 4096 + 3, boot_level_3 + \gib * 8
    .endr
    movl $boot_level_3 + 3, boot_level_4

    mov $boot_level_4, %eax
    mov %eax, %cr3
    mov $0xa0, %eax                     # PAE, global pages
    mov %eax, %cr4
    mov $0xc0000080, %ecx               # EFER: long mode, no-execute
    rdmsr
    or $0x900, %eax
    wrmsr
    mov $0x80010011, %eax               # paging, write protection, protection
    mov %eax, %cr0
    lgdt boot_gdt_pointer
    ljmp $8, $3f

.code64
3:  lea stack_top(%rip), %rsp
    call {main}

.balign 8
boot_gdt:
    .quad 0, 0x00af9b000000ffff
boot_gdt_pointer:
    .word 15
    .long boot_gdt

.section .bss.boot, "aw", @nobits
.balign 4096
boot_level_4:
    .skip 4096
boot_level_3:
    .skip 4096
boot_directories:
    .skip 4 * 4096
    .skip 128 * 1024
stack_top:

.text
