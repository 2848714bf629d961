/* AArch64 and RISC-V: loaded at LOAD_ADDRESS, and linked at the same place in the top GiB. */
ENTRY(start_physical)

SECTIONS {
    . = 0xffffffffc0200000;
    .text : AT(LOAD_ADDRESS) { KEEP(*(.text.boot)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    .data : { *(.data .data.* .sdata .sdata.* .got) }
    .bss : { *(.bss .bss.* .sbss .sbss.*) }
    ASSERT(. < 0xffffffffc0400000, "the map reserves only 2 MiB for the kernel")
    /DISCARD/ : { *(.eh_frame) }
}

start_physical = LOAD_ADDRESS;
