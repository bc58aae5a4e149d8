PROGRAMS += extents-jemalloc extents-jemalloc-static

$(OUT)/extents-%: extents.c work.h Makefile
	$(CC) $(FLAGS) -s -o $@ $< $(LINK_$*)
