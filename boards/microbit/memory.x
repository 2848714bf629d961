/* BBC micro:bit v1: nRF51822-QFAA, without a SoftDevice. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 256K
  RAM   : ORIGIN = 0x20000000, LENGTH = 16K
}

/* The heap has what lies between the statics and the stack. */
_stack_limit = ORIGIN(RAM) + LENGTH(RAM) - 4K;
