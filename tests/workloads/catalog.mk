# Allocators as they are really built, for tests/trace/catalog.rs.
FETCHED := $(foreach suite,trixie sid,$(addsuffix .so,$(addprefix $(suite)-,mimalloc jemalloc tcmalloc))) \
	crates-mimalloc.so crates-snmalloc.so
PROGRAMS += $(addprefix fetched/,$(FETCHED)) interfaces slices pools \
	$(addprefix arena-,$(addsuffix .so,ifunc ifunc-unknown google pruned hidden no-sections)) \
	heap-debug-apart $(addprefix global-,methods debug inlined lto counting counting-debug counting-lto prefixed)

$(OUT)/fetched/%.so:
	folder=$$(env -u MAKEFLAGS -u MFLAGS ../../scripts/fetch-allocators $(word 1,$(subst -, ,$*))) && \
		install -Dm644 $$folder/$(word 2,$(subst -, ,$*)).so $@

$(OUT)/interfaces: interfaces.c work.h catalog.mk
	$(CC) $(FLAGS) -o $@ $<
$(OUT)/slices: slices.c work.h catalog.mk
	$(CC) $(FLAGS) -o $@ $< -l:libglib-2.0.so.0
$(OUT)/pools: pools.cpp work.h catalog.mk
	$(CXX) $(FLAGS) -o $@ $<

ARENA_ifunc := -DIFUNC
ARENA_ifunc-unknown := -DIFUNC -DUNKNOWN
ARENA_google := -DGOOGLE
ARENA_pruned := -DPRUNED
$(OUT)/arena-%.so: arena.c work.h catalog.mk
	$(CC) $(FLAGS) -shared -fPIC $(ARENA_$*) -o $@ $<
$(OUT)/arena-hidden.so: arena.c work.h catalog.mk
	$(CC) $(FLAGS) -shared -fPIC -DHIDDEN -o $@ $<
	$(OBJCOPY) --only-keep-debug $@ $@.debug
	$(OBJCOPY) --strip-all --add-gnu-debuglink=$@.debug $@
# Clears e_shoff, and then e_shnum and e_shstrndx.
$(OUT)/arena-no-sections.so: arena.c work.h catalog.mk
	$(CC) $(FLAGS) -shared -fPIC -s -o $@ $<
	dd if=/dev/zero of=$@ bs=1 seek=40 count=8 conv=notrunc status=none
	dd if=/dev/zero of=$@ bs=1 seek=60 count=4 conv=notrunc status=none
$(OUT)/heap-debug-apart: heap.c work.h catalog.mk
	$(CC) $(FLAGS) -static -Wl,--build-id=0xcd0123456789abcd -o $@ $<
	mkdir -p $(OUT)/debug/.build-id/cd
	$(OBJCOPY) --only-keep-debug $@ $(OUT)/debug/.build-id/cd/0123456789abcd.debug
	$(STRIP) $@

GLOBAL_methods := -O --cfg never_inline
GLOBAL_inlined := -O
GLOBAL_lto := -O -Clto
GLOBAL_counting := -O --cfg counting
GLOBAL_counting-debug := --cfg counting
GLOBAL_counting-lto := -O -Clto --cfg counting
GLOBAL_prefixed := -O --cfg counting --cfg prefixed
$(OUT)/global-%: global.rs catalog.mk
	$(RUST_COMPILER) --edition 2021 --crate-name workload -Cstrip=debuginfo $(GLOBAL_$*) -o $@ $<
