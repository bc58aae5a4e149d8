PROGRAMS += hashmap

$(OUT)/hashmap: hashmap.c work.h hashmap.mk
	$(CC) $(FLAGS) -o $@ $<
