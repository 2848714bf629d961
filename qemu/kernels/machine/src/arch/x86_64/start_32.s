.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18                      # name size, value size, XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_start

.section .text.boot, "ax"
.balign 8
    .long 0xe85250d6, 0, 24             # the Multiboot2 header: magic, i386, length
    .long 0x100000000 - 0xe85250d6 - 24 # checksum
    .long 0, 8                          # the end tag

.code32
pvh_start:
    xor %eax, %eax                      # in place of a loader's magic number
.global _start
_start:
    cli
    cld
    mov %eax, %edi
    mov %ebx, %esi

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
    mov $0x20, %eax                     # PAE
    mov %eax, %cr4
    mov $0xc0000080, %ecx               # EFER: long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80000011, %eax               # paging, protection
    mov %eax, %cr0
    lgdt boot_gdt_pointer
    ljmp $8, $3f

.code64
3:  lea {stacks} + {stack_size}(%rip), %rsp
    call {start}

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

.text
