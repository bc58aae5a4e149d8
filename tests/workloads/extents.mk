PROGRAMS += extents-jemalloc extents-jemalloc-static

$(OUT)/extents-%: extents.c work.h Makefile
	cc $(FLAGS) -s -o $@ $< $(LINK_$*)
