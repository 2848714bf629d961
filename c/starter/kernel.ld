ENTRY(start_physical)

/* The Makefile gives KERNEL_OFFSET, which is that of kernel.h. */

PHDRS {
    code PT_LOAD;
    data PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = KERNEL_OFFSET + 1M;
    kernel_start = .;
    .text : AT(1M) { KEEP(*(.text.boot)) *(.text .text.*) } :code
    .note : { KEEP(*(.note.pvh)) } :code :note
    .rodata : ALIGN(4K) { *(.rodata .rodata.*) } :code
    .data : ALIGN(4K) { *(.data .data.* .got .got.*) } :data
    .bss : ALIGN(4K) { *(.bss .bss.* COMMON) }
    kernel_end = ALIGN(4K);
    /DISCARD/ : { *(.eh_frame .note.gnu.*) }
}

start_physical = start - KERNEL_OFFSET;
