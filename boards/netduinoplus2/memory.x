/* Netduino Plus 2: STM32F405RG. DMA cannot reach the core-coupled RAM (CCM). */
MEMORY
{
  FLASH : ORIGIN = 0x08000000, LENGTH = 1M
  RAM   : ORIGIN = 0x20000000, LENGTH = 128K
  CCM   : ORIGIN = 0x10000000, LENGTH = 64K
}

/* The heap has what lies between the statics and the stack, and all of the CCM. */
_stack_limit = ORIGIN(RAM) + LENGTH(RAM) - 8K;
_ccm_start = ORIGIN(CCM);
_ccm_end = ORIGIN(CCM) + LENGTH(CCM);
