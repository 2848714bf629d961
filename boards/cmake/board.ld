/* The build gives FLASH_AT and RAM_AT. */
MEMORY {
    FLASH : ORIGIN = FLASH_AT, LENGTH = 256K
    RAM : ORIGIN = RAM_AT, LENGTH = 16K
}

ENTRY(reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.* .srodata .srodata.*) } >FLASH
    .init_array : ALIGN(4) { constructors = .; KEEP(*(.init_array*)) constructors_end = .; } >FLASH
    .data : ALIGN(8) { data = .; *(.data .data.* .sdata .sdata.*) data_end = .; } >RAM AT>FLASH
    /* picolibc's errno. The section takes no room by itself, so the next one makes some. */
    .tbss (NOLOAD) : ALIGN(8) { thread_locals = .; *(.tbss .tbss.*) } >RAM
    .bss (NOLOAD) : { . += SIZEOF(.tbss); *(.bss .bss.* .sbss .sbss.* COMMON) . = ALIGN(8); end = .; } >RAM
    /DISCARD/ : { *(.ARM.exidx* .eh_frame*) }
}

data_in_flash = LOADADDR(.data);
__arm32_tls_tcb_offset = 8;
/* As STM32Cube's scripts have them. */
_estack = ORIGIN(RAM) + LENGTH(RAM);
_Min_Stack_Size = 3K;
