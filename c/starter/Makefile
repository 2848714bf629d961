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
BUILD = build
LIBRARY = framewright/libframewright.a

# `make DEBUG=1` names overflows, uses after free and leaks.
ifdef DEBUG
CFLAGS += -fno-omit-frame-pointer -fno-optimize-sibling-calls
BUILD = build/debug
LIBRARY = framewright/libframewright-debug.a
endif

OBJECTS = $(patsubst %,$(BUILD)/%.o,$(wildcard *.c *.S))
RUST_TARGET = x86_64-unknown-none
RUST_BUILD = build/rust

all: $(BUILD)/kernel

# The kernel ends QEMU with status 33. A reset, as on a triple fault, ends it with 0.
run: $(BUILD)/kernel
	$(QEMU) -m 256M -nic none -display none -serial stdio -no-reboot \
	    -device isa-debug-exit,iobase=0xf4,iosize=4 -kernel $<; test $$? = 33

$(BUILD)/kernel: kernel.ld $(OBJECTS) $(LIBRARY)
	$(LD) -T kernel.ld --gc-sections -z noexecstack -z max-page-size=4096 $(OBJECTS) $(LIBRARY) -o $@

$(BUILD)/%.o: % | $(LIBRARY)
	@mkdir -p $(BUILD)
	$(CC) $(CFLAGS) -c $< -o $@

library $(LIBRARY):
ifeq ($(shell test -d "$(FRAMEWRIGHT)/qemu" && echo checkout),checkout)
	cd "$(FRAMEWRIGHT)" && cargo qemu c-library x86_64 $(if $(DEBUG),--debug) --out "$(CURDIR)/framewright"
else
	mkdir -p framewright $(RUST_BUILD)
	ln -sfn "$$(cd "$(FRAMEWRIGHT)" && pwd)" $(RUST_BUILD)/framewright
	cp "$(FRAMEWRIGHT)/c/starter/library.toml" $(RUST_BUILD)/Cargo.toml
	cp "$(FRAMEWRIGHT)/Cargo.lock" $(RUST_BUILD)/
	cd $(RUST_BUILD) && $(if $(DEBUG),RUSTFLAGS="$$RUSTFLAGS -Cforce-frame-pointers=yes") \
	    cargo build --release $(if $(DEBUG),--features debug) --target $(RUST_TARGET) --target-dir target
	cp "$(FRAMEWRIGHT)/c/include/framewright.h" framewright/
	cp $(RUST_BUILD)/target/$(RUST_TARGET)/release/libframewright_c.a $(LIBRARY)
endif

clean:
	rm -rf build

.PHONY: all run library clean
-include $(OBJECTS:.o=.d)
