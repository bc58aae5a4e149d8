PROGRAMS += silent

# It is static, so that no probe on a shared library has to wait for its memory map.
$(OUT)/silent: silent.c work.h Makefile
	$(CC) $(FLAGS) -static -o $@ $<
