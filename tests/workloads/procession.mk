PROGRAMS += procession

$(OUT)/procession: procession.c work.h procession.mk
	$(CC) $(FLAGS) -o $@ $<
