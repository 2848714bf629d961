# The checkout of framewright, or its unpacked package.
# Only `make library` and the first build read it, and need Rust.
FRAMEWRIGHT = ../..
# x86_64 or i686
ARCH = x86_64

ifeq ($(ARCH),i686)
QEMU = qemu-system-i386
ARCH_CFLAGS = -m32 -march=i686
ARCH_LDFLAGS = -m elf_i386 --defsym=KERNEL_OFFSET=0xc0000000
BUILD = build/i686
OUT = framewright/i686
# Rust has no such target, so Cargo builds `core` from the component rust-src, which takes unstable options.
CARGO_BUILD = RUSTC_BOOTSTRAP=1 cargo build -Zjson-target-spec --target "$(CURDIR)/i686-unknown-none.json" \
    -Zbuild-std=core -Zbuild-std-features=compiler-builtins-mem
else
QEMU = qemu-system-x86_64
ARCH_CFLAGS = -mcmodel=kernel -mno-red-zone
ARCH_LDFLAGS = --defsym=KERNEL_OFFSET=0xffffffff80000000
BUILD = build
OUT = framewright
CARGO_BUILD = cargo build --target x86_64-unknown-none
endif

# On x86-64 Linux the system's compiler and linker will do. Elsewhere clang cross-compiles.
ifneq ($(shell uname -sm),Linux x86_64)
CC = clang --target=$(ARCH)-elf
LD = ld.lld
endif

CFLAGS = -std=c99 -O2 -g -Wall -Wextra -Werror -I. -I$(OUT) -MMD \
    -ffreestanding -fno-pic -fno-stack-protector -mgeneral-regs-only $(ARCH_CFLAGS)
LIBRARY = $(OUT)/libframewright.a

# `make DEBUG=1` names overflows, uses after free and leaks.
override DEBUG := $(filter-out 0,$(DEBUG))
ifdef DEBUG
CFLAGS += -fno-omit-frame-pointer -fno-optimize-sibling-calls
BUILD := $(BUILD)/debug
LIBRARY = $(OUT)/libframewright-debug.a
endif

OBJECTS = $(patsubst %,$(BUILD)/%.o,$(wildcard *.c *.S $(ARCH)/*.c $(ARCH)/*.S))
RUST_BUILD = build/rust

all: $(BUILD)/kernel

# The kernel ends QEMU with status 33. A reset, as on a triple fault, ends it with 0.
run: $(BUILD)/kernel
	{ $(QEMU) -m 256M -nic none -display none -serial stdio -no-reboot \
	    -device isa-debug-exit,iobase=0xf4,iosize=4 -kernel $<; echo $$? >$(BUILD)/status; } $(if $(DEBUG),| sh symbols $<)
	@test $$(cat $(BUILD)/status) = 33

$(BUILD)/kernel: kernel.ld $(OBJECTS) $(LIBRARY)
	$(LD) $(ARCH_LDFLAGS) -T kernel.ld --gc-sections -z noexecstack -z max-page-size=4096 $(OBJECTS) $(LIBRARY) -o $@

$(BUILD)/%.o: % | $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -c $< -o $@

library $(LIBRARY):
	@test -d "$(FRAMEWRIGHT)/c/include" || { echo "set FRAMEWRIGHT to the path of the checkout or the unpacked package" >&2; exit 1; }
ifeq ($(shell test -d "$(FRAMEWRIGHT)/qemu" && echo checkout),checkout)
	cd "$(FRAMEWRIGHT)" && cargo qemu c-library $(ARCH) $(if $(DEBUG),--debug) --out "$(CURDIR)/$(OUT)"
else
	mkdir -p $(OUT) $(RUST_BUILD)
	ln -sfn "$$(cd "$(FRAMEWRIGHT)" && pwd)" $(RUST_BUILD)/framewright
	cp "$(FRAMEWRIGHT)/c/starter/library.toml" $(RUST_BUILD)/Cargo.toml
	cp "$(FRAMEWRIGHT)/Cargo.lock" $(RUST_BUILD)/
	cd $(RUST_BUILD) && $(if $(DEBUG),RUSTFLAGS="$$RUSTFLAGS -Cforce-frame-pointers=yes") \
	    $(CARGO_BUILD) --release $(if $(DEBUG),--features debug) --target-dir target
	cp "$(FRAMEWRIGHT)/c/include/framewright.h" $(OUT)/
	cp $(RUST_BUILD)/target/$(ARCH)-unknown-none/release/libframewright_c.a $(LIBRARY)
endif

clean:
	rm -rf build

.PHONY: all run library clean
-include $(OBJECTS:.o=.d)
