PROGRAMS += procession

$(OUT)/procession: procession.c work.h procession.mk
	cc $(FLAGS) -o $@ $<
