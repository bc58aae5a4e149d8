PROGRAMS += busy-cramped

$(OUT)/busy-cramped: busy.c work.h Makefile
	$(MUSL_CC) $(FLAGS) -DCRAMPED -static -Wl,-z,noseparate-code -o $@ $<
