# The checkout of framewright, or its unpacked package.
# Only `make library` and the first build read it, and need Rust.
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
RUST_TARGET = x86_64-unknown-none
RUST_BUILD = build/rust/$(RUST_TARGET)/release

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
ifeq ($(shell test -d "$(FRAMEWRIGHT)/qemu" && echo checkout),checkout)
	cd "$(FRAMEWRIGHT)" && cargo qemu c-library x86_64 --out "$(CURDIR)/framewright"
else
	cargo build --release --target $(RUST_TARGET) --manifest-path "$(FRAMEWRIGHT)/Cargo.toml" --target-dir build/rust
	@mkdir -p framewright
	cp "$(FRAMEWRIGHT)/c/include/framewright.h" framewright/
	rustc $(RUSTFLAGS) "$(FRAMEWRIGHT)/c/src/lib.rs" --edition 2024 --crate-type staticlib --target $(RUST_TARGET) \
	    -Copt-level=2 -Clto -L $(RUST_BUILD)/deps --extern framewright=$(RUST_BUILD)/libframewright.rlib -o $(LIBRARY)
endif

clean:
	rm -rf build

.PHONY: all run library clean
-include $(OBJECTS:.o=.d)
