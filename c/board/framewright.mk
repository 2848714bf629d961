# Include this, and add the first two to the compiler's flags and, before the C library, to the linker's.
FRAMEWRIGHT_DIR := $(dir $(lastword $(MAKEFILE_LIST)))
FRAMEWRIGHT_CFLAGS := -I$(FRAMEWRIGHT_DIR)
# The first option keeps the archive even if only the C library calls malloc.
FRAMEWRIGHT_LDLIBS := -Wl,--undefined=fw_board_alloc,--gc-sections $(FRAMEWRIGHT_DIR)libframewright_board.a
# With FreeRTOS, compile this in place of heap_N.c.
FRAMEWRIGHT_FREERTOS := $(FRAMEWRIGHT_DIR)heap_framewright.c
# With picolibc, compile this too, so that a failed malloc sets errno.
FRAMEWRIGHT_ERRNO := $(FRAMEWRIGHT_DIR)framewright_errno.c
