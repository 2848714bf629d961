ENTRY(_start)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = BASE;
    __kernel_start = .;
    .text : { KEEP(*(.text.boot)) *(.text .text.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .rodata : ALIGN(4K) { *(.rodata .rodata.* .srodata .srodata.*) } :image
    .data : ALIGN(4K) { *(.data .data.* .sdata .sdata.* .got .got.*) }
    .bss : ALIGN(4K) { *(.bss .bss.* .sbss .sbss.*) }
    __kernel_end = ALIGN(4K);
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
