# For tests/trace/stub.rs.
PROGRAMS += $(addprefix throwing-,glibc jemalloc tcmalloc static budget budget-unoptimised budget-frame-pointers) \
	$(addprefix resuming-,glibc jemalloc tcmalloc mimalloc) wrapper.so exits

THROWING_budget := -DBUDGET
THROWING_budget-unoptimised := -DBUDGET -O0
THROWING_budget-frame-pointers := -DBUDGET -fno-omit-frame-pointer
$(OUT)/throwing-%: throwing.cpp work.h stub.mk
	$(CXX) -std=c++17 $(FLAGS) $(THROWING_$*) -o $@ $< $(LINK_$*)
$(OUT)/resuming-%: resuming.c work.h stub.mk
	$(CC) $(FLAGS) -o $@ $< $(LINK_$*)
$(OUT)/wrapper.so: wrapper.c stub.mk
	$(CC) $(FLAGS) -shared -fPIC -o $@ $<
$(OUT)/exits: exits.cpp work.h stub.mk
	$(CXX) $(FLAGS) -o $@ $<
