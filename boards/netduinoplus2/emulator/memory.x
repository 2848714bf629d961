/* QEMU has no core-coupled RAM, so the upper half of the SRAM stands in for it. */
MEMORY
{
  FLASH : ORIGIN = 0x08000000, LENGTH = 1M
  RAM   : ORIGIN = 0x20000000, LENGTH = 64K
  CCM   : ORIGIN = 0x20010000, LENGTH = 64K
}

/* The heap has what lies between the statics and the stack, and all of the CCM. */
_stack_limit = ORIGIN(RAM) + LENGTH(RAM) - 8K;
_ccm_start = ORIGIN(CCM);
_ccm_end = ORIGIN(CCM) + LENGTH(CCM);
