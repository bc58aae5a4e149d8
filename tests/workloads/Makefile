# The programs that the tests trace. The tests run: make OUT=folder
# Each NAME.mk adds its own to PROGRAMS.
.DEFAULT_GOAL := all
FLAGS := -O2 -g -fomit-frame-pointer -fno-builtin -pthread -Wall -Werror -Wno-alloc-size-larger-than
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
	family-glibc pages-glibc custom custom-endbr extended plugin-a.so plugin-b.so \
	cgo pure rust-system rust-jemalloc leaky server
include $(wildcard *.mk)

all: $(addprefix $(OUT)/,$(PROGRAMS))
.DELETE_ON_ERROR:

define with_allocator
$$(OUT)/$(1)-%: $(1).c work.h Makefile
	cc $$(FLAGS) -o $$@ $$< $$(LINK_$$*)
$$(OUT)/$(1)-musl: $(1).c work.h Makefile
	musl-gcc $$(FLAGS) -o $$@ $$<
$$(OUT)/$(1)-musl-static: $(1).c work.h Makefile
	musl-gcc $$(FLAGS) -static -o $$@ $$<
endef
$(foreach name,heap reach frames family pages load busy delicate,$(eval $(call with_allocator,$(name))))

$(OUT)/objects-%: objects.cpp work.h Makefile
	c++ -std=c++17 $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/killer: killer.c work.h Makefile
	cc $(FLAGS) -o $@ $<
$(OUT)/heap-32: Makefile
	printf '.globl _start\n_start: mov $$29, %%eax; int $$0x80\n' | cc -m32 -nostdlib -static -x assembler -o $@ -
$(OUT)/custom: custom.c work.h Makefile
	cc $(FLAGS) -fcf-protection=none -o $@ $<
$(OUT)/custom-endbr: custom.c work.h Makefile
	cc $(FLAGS) -fcf-protection=full -o $@ $<
$(OUT)/extended: extended.c work.h Makefile
	cc $(FLAGS) -o $@ $< -ljemalloc
$(OUT)/plugin-%.so: plugin.c work.h Makefile
	cc $(FLAGS) -shared -fPIC -DNAME=from_$* -DSIZE=$(if $(filter a,$*),111,222) -o $@ $<
$(OUT)/leaky $(OUT)/server: $(OUT)/%: ../../examples/%.c
	cc -g -pthread -Wall -Werror -o $@ $<

# The same program, with its rules and names kept in each of the places that they can be.
$(OUT)/frames-debug-frame: frames.c work.h Makefile
	cc $(FLAGS) -fno-asynchronous-unwind-tables -gz -o $@ $<
$(OUT)/frames-no-rules: frames.c work.h Makefile
	cc $(FLAGS) -fno-asynchronous-unwind-tables -g0 -o $@ $<
$(OUT)/frames-stripped: $(OUT)/frames-glibc
	objcopy --strip-debug --strip-symbol=leaf $< $@
$(OUT)/frames-linked: $(OUT)/frames-glibc
	objcopy --only-keep-debug -R .note.gnu.build-id $< $@.debug
	objcopy --strip-all -R .note.gnu.build-id --add-gnu-debuglink=$@.debug $< $@
$(OUT)/frames-by-id: frames.c work.h Makefile
	cc $(FLAGS) -Wl,--build-id=0xabcdef0123456789 -o $@ $<
	mkdir -p $(OUT)/debug/.build-id/ab
	objcopy --only-keep-debug --compress-debug-sections $@ $(OUT)/debug/.build-id/ab/cdef0123456789.debug
	strip $@
$(OUT)/frames-mini: $(OUT)/frames-glibc
	objcopy --only-keep-debug $< $@.names
	objcopy --strip-debug $@.names && xz -f $@.names
	objcopy --strip-all --add-section .gnu_debugdata=$@.names.xz $< $@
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
	rustc -O -Cdebuginfo=1 --crate-name workload -o $@ $<
# The package is put together here, because `cargo install --git` would find any Cargo.toml in the repository.
$(OUT)/rust-jemalloc: rust/src/main.rs rust/manifest.toml rust/manifest.lock
	install -Dm644 rust/src/main.rs $(OUT).package/src/main.rs
	cp rust/manifest.toml $(OUT).package/Cargo.toml
	cp rust/manifest.lock $(OUT).package/Cargo.lock
	env -u MAKEFLAGS cargo build -q --release --locked --manifest-path $(OUT).package/Cargo.toml \
		--features tikv-jemallocator --target-dir $(OUT).rust
	cp $(OUT).rust/release/workload $@
