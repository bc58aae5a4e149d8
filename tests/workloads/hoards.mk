PROGRAMS += hoards

$(OUT)/hoards: hoards.c work.h hoards.mk
	$(CC) $(FLAGS) -o $@ $<
