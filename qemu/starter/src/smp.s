# Where the second CPU starts: from real mode, in a copy in the first MiB, to `smp::main` in 64-bit mode.

.section .rodata.trampoline, "a"
.code16
.global TRAMPOLINE
TRAMPOLINE:
    cli
    cld
    mov $0xa0, %eax                     # as in boot.s
    mov %eax, %cr4
    movl %cs:{root}, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx
    rdmsr
    or $0x900, %eax
    wrmsr
    lgdtl %cs:(ap_gdt_pointer - TRAMPOLINE)
    mov $0x80010011, %eax
    mov %eax, %cr0
    ljmpl $8, $ap_start
.balign 8
ap_gdt:
    .quad 0, 0x00af9b000000ffff
ap_gdt_pointer:
    .word 15
    .long ap_gdt
.org TRAMPOLINE + {root}

.text
.code64
ap_start:
    mov {stack}(%rip), %rsp
    call {main}
