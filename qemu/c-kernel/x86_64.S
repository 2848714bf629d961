/* The second CPU's way from real mode to C. It runs from a copy in the start page. */
#include "kernel.h"
#include "test.h"

#define COPIED(label) (START_PAGE + label - trampoline)

.text
.global trampoline, trampoline_end
.code16
trampoline:
    movl $boot_root_table - KERNEL_OFFSET, %ebx
    movl %ebx, %cr3
    movl $0x20, %ebx /* PAE */
    movl %ebx, %cr4
    movl $0xc0000080, %ecx /* EFER: long mode, no-execute */
    movl $0x900, %eax
    xorl %edx, %edx
    wrmsr
    lgdtl COPIED(descriptors)
    movl $0x80010011, %ebx /* paging, write protection, protected mode */
    movl %ebx, %cr0
    ljmpl $8, $COPIED(long_mode)
.code64
long_mode:
    movabs $in_the_image, %rax
    jmp *%rax
descriptors: /* The unused first entry holds the table's own limit and address. */
    .word 15
    .long COPIED(descriptors)
    .word 0
    .quad 0x00af9b000000ffff
trampoline_end:

in_the_image:
    lea second_stack + STACK_BYTES(%rip), %rsp
    movb $1, second_cpu_is_up(%rip)
    call second_cpu_main

.global user_code, return_42, enter_user_mode, user_page_fault, user_call
user_code:
    incq (%rsi)
    ud2
return_42:
    mov $42, %eax
    ret

/* (pc, argument, the place of the kernel's stack pointer). Returns a `struct trap` whose access is the
 * error code of a page fault, or 0. */
enter_user_mode:
    pushfq
    mov %rsp, (%rdx)
    mov %rsp, %r11
    push $0x1b
    push $0
    push $2
    push $0x13
    push %rdi
    iretq
user_page_fault:
    mov %cr2, %rax
    pop %rdx
    jmp 1f
user_call:
    xor %edx, %edx
1:  mov %r11, %rsp
    popfq
    ret
