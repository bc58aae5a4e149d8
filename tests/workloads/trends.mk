PROGRAMS += trends endings

$(OUT)/trends: trends.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
$(OUT)/endings: endings.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
