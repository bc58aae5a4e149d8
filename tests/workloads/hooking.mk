PROGRAMS += hooking

$(OUT)/hooking: hooking.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
