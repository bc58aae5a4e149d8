PROGRAMS += dumped-glibc dumped-jemalloc
$(OUT)/dumped-%: dumped.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $< $(LINK_$*)
