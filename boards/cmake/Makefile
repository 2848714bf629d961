# The same program without CMake. CC and CFLAGS name the compiler and the core.
include framewright/framewright.mk

firmware: start.c main.c $(FRAMEWRIGHT_ERRNO)
	$(CC) $(CFLAGS) -Wall -Wextra -Werror -Os -fno-builtin $(FRAMEWRIGHT_CFLAGS) -nostartfiles -Tboard.ld $^ $(FRAMEWRIGHT_LDLIBS) -o $@
