/* HiFive1 Rev B: FE310-G002. The boot loader has the first 64 KiB of the 4 MiB flash. */
MEMORY
{
  FLASH : ORIGIN = 0x20010000, LENGTH = 4M - 64K
  RAM   : ORIGIN = 0x80000000, LENGTH = 16K
}

REGION_ALIAS("REGION_TEXT", FLASH);
REGION_ALIAS("REGION_RODATA", FLASH);
REGION_ALIAS("REGION_DATA", RAM);
REGION_ALIAS("REGION_BSS", RAM);
REGION_ALIAS("REGION_HEAP", RAM);
REGION_ALIAS("REGION_STACK", RAM);

/* The heap has what lies between the statics and the stack. */
_stack_limit = ORIGIN(RAM) + LENGTH(RAM) - 4K;
