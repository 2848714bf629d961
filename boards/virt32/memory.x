/* QEMU's 32-bit `virt` machine, for the tests that need more RAM than a board has. */
MEMORY
{
  FLASH : ORIGIN = 0x80000000, LENGTH = 1M
  RAM   : ORIGIN = 0x80100000, LENGTH = 31M
}

REGION_ALIAS("REGION_TEXT", FLASH);
REGION_ALIAS("REGION_RODATA", FLASH);
REGION_ALIAS("REGION_DATA", RAM);
REGION_ALIAS("REGION_BSS", RAM);
REGION_ALIAS("REGION_HEAP", RAM);
REGION_ALIAS("REGION_STACK", RAM);

/* The heap has what lies between the statics and the stack. */
_stack_limit = ORIGIN(RAM) + LENGTH(RAM) - 64K;
