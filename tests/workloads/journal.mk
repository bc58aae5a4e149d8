# For tests/trace/journal.rs and tests/trace/handover.rs.
PROGRAMS += $(addprefix journal-,glibc jemalloc static)

$(OUT)/journal-%: journal.c work.h journal.mk
	$(CC) $(FLAGS) -fno-omit-frame-pointer -o $@ $< $(if $(filter static,$*),-DSTATIC) $(LINK_$*)
