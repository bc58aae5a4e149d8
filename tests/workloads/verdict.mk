PROGRAMS += $(addprefix verdict-,$(ALLOCATORS)) $(addprefix arrays-,$(ALLOCATORS))

$(OUT)/verdict-%: verdict.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/arrays-%: arrays.cpp work.h Makefile
	$(CXX) -std=c++17 $(FLAGS) -o $@ $< $(LINK_$*)
