# FreeRTOS on framewright, for QEMU's mps2-an385. Copy this folder, and in the copy:
#   sh PACKAGE/c/board/build --libc cortex-m3 framewright
#   make run FREERTOS=path/to/FreeRTOS-Kernel
FREERTOS = FreeRTOS-Kernel
CC = arm-none-eabi-gcc
include framewright/framewright.mk

PORT = $(FREERTOS)/portable/GCC/ARM_CM3
SOURCES = main.c board.c $(addprefix $(FREERTOS)/,tasks.c list.c queue.c) $(PORT)/port.c $(FRAMEWRIGHT_FREERTOS)
CFLAGS = -mcpu=cortex-m3 -O2 -g -Wall -Wextra -Werror -I. -I$(FREERTOS)/include -I$(PORT) $(FRAMEWRIGHT_CFLAGS)

firmware: $(SOURCES) FreeRTOSConfig.h board.ld $(FRAMEWRIGHT_DIR)libframewright_board.a
	$(CC) $(CFLAGS) $(SOURCES) -nostartfiles --specs=nano.specs --specs=nosys.specs -Tboard.ld $(FRAMEWRIGHT_LDLIBS) -o $@

run: firmware
	qemu-system-arm -M mps2-an385 -display none -semihosting -kernel $<

.PHONY: run
