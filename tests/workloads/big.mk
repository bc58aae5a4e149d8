PROGRAMS += $(addprefix big-,glibc tcmalloc stripped no-rtti)
LINK_no-rtti := -fno-rtti

$(OUT)/big-%: big.cpp work.h Makefile
	$(CXX) -std=c++17 $(FLAGS) -o $@ $< $(LINK_$*)
