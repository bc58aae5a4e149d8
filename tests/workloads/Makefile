# The programs that the tests trace. The tests run: make OUT=folder
# Each NAME.mk adds its own to PROGRAMS.
.DEFAULT_GOAL := all
FLAGS := -O2 -g -fomit-frame-pointer -fno-builtin -pthread -Wall -Werror -Wno-alloc-size-larger-than
CXX := c++
STRIP := strip
OBJCOPY := objcopy
MUSL_CC := musl-gcc
# rustc would look for make's job server, which plain recipes do not inherit.
RUST_COMPILER := env -u MAKEFLAGS -u MFLAGS $(or $(RUSTC),rustc)
# scripts/for-arm64 sets ARM64_ROOT, to build for arm64 on another machine.
ifdef ARM64_ROOT
export ARCH := aarch64
export CC := aarch64-linux-gnu-gcc
export CXX := aarch64-linux-gnu-g++
export GOARCH := arm64
STRIP := aarch64-linux-gnu-strip
OBJCOPY := aarch64-linux-gnu-objcopy
MUSL_CC := $(CC) -mno-outline-atomics -specs $(OUT)/musl.specs
RUST_COMPILER += --target $(CARGO_BUILD_TARGET) -Clinker=$(CC) -L $(ARM64_ROOT)/usr/lib/aarch64-linux-gnu -Clink-arg=-Wl,--allow-shlib-undefined
FLAGS += -idirafter $(ARM64_ROOT)/usr/include -L$(ARM64_ROOT)/usr/lib/aarch64-linux-gnu -Wl,--allow-shlib-undefined
$(shell sed 's|/usr/|$(ARM64_ROOT)&|g' $(ARM64_ROOT)/usr/lib/aarch64-linux-musl/musl-gcc.specs >$(OUT)/musl.specs)
endif
ARCH ?= $(shell uname -m)
# With landing pads, and without.
ifeq ($(ARCH),aarch64)
GUARDED := -mbranch-protection=standard
UNGUARDED := -mbranch-protection=none
FLAGS += $(GUARDED)
else
GUARDED := -fcf-protection=full
UNGUARDED := -fcf-protection=none
endif
LINK_jemalloc := -Wl,--no-as-needed -ljemalloc
LINK_tcmalloc := -Wl,--no-as-needed -ltcmalloc_minimal
LINK_mimalloc := -Wl,--no-as-needed -lmimalloc
# Debian builds mimalloc as C, and its own new aborts where it should throw.
LINK_over-mimalloc := -Wl,--no-as-needed -lstdc++ -lmimalloc
LINK_static := -static
LINK_jemalloc-static := -Wl,-Bstatic -ljemalloc_pic -Wl,-Bdynamic -lm
LINK_asan := -fsanitize=address
LINK_stripped := -static -s
ALLOCATORS := glibc jemalloc tcmalloc mimalloc

PROGRAMS := $(addprefix heap-,$(ALLOCATORS) static jemalloc-static stripped musl musl-static 32) \
	$(addprefix objects-,$(ALLOCATORS) static over-mimalloc) $(addprefix reach-,$(ALLOCATORS)) $(addprefix load-,$(ALLOCATORS)) \
	$(addprefix frames-,glibc musl debug-frame no-rules stripped linked by-id mini dwz) \
	$(addprefix busy-,$(ALLOCATORS) musl musl-static) $(addprefix delicate-,glibc static asan) killer \
	family-glibc pages-glibc custom custom-endbr extended plugin-a.so plugin-b.so libdmtcp.so \
	cgo pure rust-system rust-jemalloc leaky server
include $(wildcard *.mk)

all: $(addprefix $(OUT)/,$(PROGRAMS))
.DELETE_ON_ERROR:

define with_allocator
$$(OUT)/$(1)-%: $(1).c work.h Makefile
	$(CC) $$(FLAGS) -o $$@ $$< $$(LINK_$$*)
$$(OUT)/$(1)-musl: $(1).c work.h Makefile
	$(MUSL_CC) $$(FLAGS) -o $$@ $$<
$$(OUT)/$(1)-musl-static: $(1).c work.h Makefile
	$(MUSL_CC) $$(FLAGS) -static -o $$@ $$<
endef
$(foreach name,heap reach frames family pages load busy delicate,$(eval $(call with_allocator,$(name))))

$(OUT)/objects-%: objects.cpp work.h Makefile
	$(CXX) -std=c++17 $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/killer: killer.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
$(OUT)/heap-32: Makefile
ifeq ($(ARCH),aarch64)
	printf '.globl _start\n_start: mov r7, #29; svc 0\n' | clang --target=armv7-linux-gnueabi -c -x assembler -o $@.o -
	aarch64-linux-gnu-ld -m armelf_linux_eabi -o $@ $@.o && rm $@.o
else
	printf '.globl _start\n_start: mov $$29, %%eax; int $$0x80\n' | cc -m32 -nostdlib -static -x assembler -o $@ -
endif
$(OUT)/custom: custom.c work.h Makefile
	$(CC) $(FLAGS) $(UNGUARDED) -o $@ $<
$(OUT)/custom-endbr: custom.c work.h Makefile
	$(CC) $(FLAGS) $(GUARDED) -o $@ $<
$(OUT)/extended: extended.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $< -ljemalloc
$(OUT)/plugin-%.so: plugin.c work.h Makefile
	$(CC) $(FLAGS) -shared -fPIC -DNAME=from_$* -DSIZE=$(if $(filter a,$*),111,222) -o $@ $<
$(OUT)/libdmtcp.so: checkpointing.c work.h Makefile
	$(CC) $(FLAGS) -shared -fPIC -o $@ $<
$(OUT)/leaky $(OUT)/server: $(OUT)/%: ../../examples/%.c
	$(CC) -g -pthread -Wall -Werror -o $@ $<

# The same program, with its rules and names kept in each of the places that they can be.
$(OUT)/frames-debug-frame: frames.c work.h Makefile
	$(CC) $(FLAGS) -fno-asynchronous-unwind-tables -gz -o $@ $<
$(OUT)/frames-no-rules: frames.c work.h Makefile
	$(CC) $(FLAGS) -fno-asynchronous-unwind-tables -g0 -o $@ $<
$(OUT)/frames-stripped: $(OUT)/frames-glibc
	$(OBJCOPY) --strip-debug --strip-symbol=leaf $< $@
$(OUT)/frames-linked: $(OUT)/frames-glibc
	$(OBJCOPY) --only-keep-debug -R .note.gnu.build-id $< $@.debug
	$(OBJCOPY) --strip-all -R .note.gnu.build-id --add-gnu-debuglink=$@.debug $< $@
$(OUT)/frames-by-id: frames.c work.h Makefile
	$(CC) $(FLAGS) -Wl,--build-id=0xabcdef0123456789 -o $@ $<
	mkdir -p $(OUT)/debug/.build-id/ab
	$(OBJCOPY) --only-keep-debug --compress-debug-sections $@ $(OUT)/debug/.build-id/ab/cdef0123456789.debug
	$(STRIP) $@
$(OUT)/frames-mini: $(OUT)/frames-glibc
	$(OBJCOPY) --only-keep-debug $< $@.names
	$(OBJCOPY) --strip-debug $@.names && xz -f $@.names
	$(OBJCOPY) --strip-all --add-section .gnu_debugdata=$@.names.xz $< $@
$(OUT)/frames-dwz: $(OUT)/frames-glibc
	mkdir -p $(OUT)/debug/.dwz
	cp $< $@ && cp $< $@.twin
	dwz -m $(OUT)/debug/.dwz/shared -M /usr/lib/debug/.dwz/shared $@ $@.twin
	rm $@.twin

$(OUT)/cgo: cgo.go
	GOCACHE=$(OUT).go CGO_ENABLED=1 go build -o $@ $<
$(OUT)/pure: pure.go
	GOCACHE=$(OUT).go CGO_ENABLED=0 go build -o $@ $<
$(OUT)/rust-system: rust/src/main.rs
	$(RUST_COMPILER) -O -Cdebuginfo=1 --crate-name workload -o $@ $<
# The package is put together here, because `cargo install --git` would find any Cargo.toml in the repository.
$(OUT)/rust-jemalloc: rust/src/main.rs rust/src/holding.rs rust/manifest.toml rust/manifest.lock
	install -Dm644 rust/src/main.rs $(OUT).package/src/main.rs
	install -Dm644 rust/src/holding.rs $(OUT).package/src/bin/holding.rs
	cp rust/manifest.toml $(OUT).package/Cargo.toml
	cp rust/manifest.lock $(OUT).package/Cargo.lock
	env -u MAKEFLAGS -u CC -u CXX -u CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS \
		JEMALLOC_SYS_WITH_LG_PAGE=$(if $(filter aarch64,$(ARCH)),16,12) cargo build -q --release --locked --manifest-path $(OUT).package/Cargo.toml \
		--features tikv-jemallocator --target-dir $(OUT).rust
	cp $(OUT).rust/$(CARGO_BUILD_TARGET)/release/workload $@
