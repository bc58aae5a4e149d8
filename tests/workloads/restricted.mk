PROGRAMS += restricted-glibc restricted-jemalloc-static elusive

$(OUT)/restricted-%: restricted.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/elusive: elusive.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
