PROGRAMS += $(addprefix owners-,$(ALLOCATORS) musl musl-static static unnamed)
ifndef ARM64_ROOT
PROGRAMS += owners-lsan
endif
LINK_lsan := -fsanitize=leak
LINK_unnamed := -s

$(OUT)/owners-%: owners.c work.h owners.mk
	$(CC) $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/owners-musl: owners.c work.h owners.mk
	$(MUSL_CC) $(FLAGS) -o $@ $<
$(OUT)/owners-musl-static: owners.c work.h owners.mk
	$(MUSL_CC) $(FLAGS) -static -o $@ $<
