# For tests/trace/without_bpf.rs.
PROGRAMS += confine

$(OUT)/confine: confine.c confine.mk
	$(CC) $(FLAGS) -o $@ $<
