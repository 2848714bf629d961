/* Both CPUs start here, with the MMU off, and go to C in the higher half. One table serves both
 * halves, of 39 bits each. */
#include "test.h"

#define DEVICE_BLOCK(address) ((address) | 0x405) /* accessed, memory type 1 */
#define RAM_BLOCK(address) ((address) | 0x701)    /* accessed, shareable, memory type 0 */

.section .text.boot, "ax"
    mov x0, 0xff /* type 0 is write-back memory, and type 1 a device */
    msr mair_el1, x0
    ldr x0, =0xb5193519 /* each half: 39 bits, 4 KiB pages, cached and shared tables */
    msr tcr_el1, x0
    adrp x0, boot_table
    msr ttbr0_el1, x0
    msr ttbr1_el1, x0
    msr cpacr_el1, xzr /* the FPU traps */
    isb
    ldr x0, =0x30d01805 /* the MMU and both caches */
    msr sctlr_el1, x0
    isb
    ldr x0, =1f
    br x0
1:  adr x0, vectors
    msr vbar_el1, x0
    mrs x0, mpidr_el1
    tbnz x0, 0, 2f
    ldr x0, =first_stack + STACK_BYTES
    mov sp, x0
    b kernel_main
2:  ldr x0, =second_stack + STACK_BYTES
    mov sp, x0
    b second_cpu_main

.balign 2048
vectors:
    .rept 512
    b on_trap
    .endr

.data
.balign 4096
.global boot_table
boot_table:
    .quad DEVICE_BLOCK(0), RAM_BLOCK(0x40000000) /* the identity map and the direct map */
    .fill 509, 8, 0
    .quad RAM_BLOCK(0x40000000) /* the image */

.bss
.balign 16
first_stack:
    .skip STACK_BYTES
