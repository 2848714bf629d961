ENTRY(_start)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    __kernel_start = .;
    .text : { *(.text .text.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .rodata : ALIGN(4K) { *(.rodata .rodata.*) } :image
    .data : ALIGN(4K) { *(.data .data.* .got .got.*) }
    .bss : ALIGN(4K) { *(.bss .bss.*) }
    __kernel_end = ALIGN(4K);
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
