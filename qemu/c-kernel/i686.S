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
    movl $0x10, %ebx /* pages of 4 MiB */
    movl %ebx, %cr4
    lgdtl COPIED(descriptors)
    movl $0x80010011, %ebx /* paging, write protection, protected mode */
    movl %ebx, %cr0
    ljmpl $8, $in_the_image
descriptors: /* The unused first entry holds the table's own limit and address. */
    .word 23
    .long COPIED(descriptors)
    .word 0
    .quad 0x00cf9b000000ffff, 0x00cf93000000ffff
trampoline_end:

.code32
in_the_image:
    mov $16, %eax
    .irp segment, ds, es, ss
    mov %eax, %\segment
    .endr
    mov $second_stack + STACK_BYTES, %esp
    movb $1, second_cpu_is_up
    call second_cpu_main

.global user_code, return_42, enter_user_mode, user_page_fault, user_call
user_code:
    incl (%ecx)
    ud2
return_42:
    mov $42, %eax
    ret

enter_user_mode:
    pushfl
    mov 16(%esp), %eax
    mov %esp, (%eax)
    mov 12(%esp), %ecx
    mov 8(%esp), %edx
    mov $0x23, %eax /* Ring 0 may use ring 3's data segment, so no trap has to change it. */
    mov %eax, %ds
    mov %eax, %es
    push %eax
    push $0
    push $2
    push $0x1b
    push %edx
    iretl
user_page_fault:
    mov %cr2, %eax
    pop %edx
    jmp 1f
user_call:
    xor %edx, %edx
1:  add $20, %esp
    popfl
    ret
