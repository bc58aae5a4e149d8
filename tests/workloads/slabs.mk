# One stripped program under each allocator that keeps its blocks in slabs, for tests/trace/explain/slabs.rs.
PROGRAMS += $(addprefix slabs-,glibc jemalloc jemalloc-static tcmalloc tcmalloc-static mimalloc musl musl-static) \
	rust-holding
LINK_tcmalloc-static := -Wl,-Bstatic -ltcmalloc_minimal -Wl,-Bdynamic -lstdc++ -lm
LINK_musl-static := -static

$(OUT)/slabs-%: slabs.c work.h slabs.mk
	$(if $(findstring musl,$*),$(MUSL_CC),$(CC)) $(FLAGS) -s -o $@ $< $(LINK_$*)
# It is a second program of the same package.
$(OUT)/rust-holding: $(OUT)/rust-jemalloc
	$(STRIP) -o $@ $(OUT).rust/$(CARGO_BUILD_TARGET)/release/holding
