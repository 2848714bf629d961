# The checkout of framewright. Only `make library` and the first build read it, and need Rust.
FRAMEWRIGHT = ../..
QEMU = qemu-system-x86_64

# On x86-64 Linux the system's compiler and linker will do. Elsewhere clang cross-compiles.
ifneq ($(shell uname -sm),Linux x86_64)
CC = clang --target=x86_64-elf
LD = ld.lld
endif

CFLAGS = -std=c99 -O2 -g -Wall -Wextra -Werror -Iframewright -MMD \
    -ffreestanding -fno-pic -fno-stack-protector -mcmodel=kernel -mno-red-zone -mgeneral-regs-only
OBJECTS = $(patsubst %,build/%.o,$(wildcard *.c *.S))
LIBRARY = framewright/libframewright.a

all: build/kernel

# The kernel ends QEMU with status 33. A reset, as on a triple fault, ends it with 0.
run: build/kernel
	$(QEMU) -m 256M -nic none -display none -serial stdio -no-reboot \
	    -device isa-debug-exit,iobase=0xf4,iosize=4 -kernel $<; test $$? = 33

build/kernel: kernel.ld $(OBJECTS) $(LIBRARY)
	$(LD) -T kernel.ld --gc-sections -z noexecstack -z max-page-size=4096 $(OBJECTS) $(LIBRARY) -o $@

build/%.o: % | $(LIBRARY)
	@mkdir -p build
	$(CC) $(CFLAGS) -c $< -o $@

library $(LIBRARY):
	cd "$(FRAMEWRIGHT)" && cargo qemu c-library x86_64 --out "$(CURDIR)/framewright"

clean:
	rm -rf build

.PHONY: all run library clean
-include $(OBJECTS:.o=.d)
