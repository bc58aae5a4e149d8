PROGRAMS += $(addprefix verdict-,$(ALLOCATORS)) $(addprefix arrays-,$(ALLOCATORS))

$(OUT)/verdict-%: verdict.c work.h Makefile
	cc $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/arrays-%: arrays.cpp work.h Makefile
	c++ -std=c++17 $(FLAGS) -o $@ $< $(LINK_$*)
