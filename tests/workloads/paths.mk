# Heaps that are held through each kind of declaration, for tests/trace/explain/paths.rs.
PROGRAMS += paths-c paths-cpp paths-rust

$(OUT)/paths-c: paths.c paths_store.c paths.h work.h paths.mk
	$(CC) $(FLAGS) -o $@ paths.c paths_store.c
$(OUT)/paths-cpp: paths.cpp paths.h work.h paths.mk
	$(CXX) -std=c++17 $(FLAGS) -O0 -o $@ $<
$(OUT)/paths-rust: paths.rs paths.mk
	$(RUST_COMPILER) --edition 2021 -g -o $@ $<
