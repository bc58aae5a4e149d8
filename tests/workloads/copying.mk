PROGRAMS += copying copying.so sanitized

$(OUT)/copying: copying.c work.h Makefile
	$(CC) $(FLAGS) -o $@ $<
$(OUT)/copying.so: copying.c work.h Makefile
	$(CC) $(FLAGS) -shared -fPIC -DAS_LIBRARY -o $@ $<
$(OUT)/sanitized: Makefile
	echo 'int main(void) { return 0; }' | $(CC) $(FLAGS) $(LINK_asan) -x c -o $@ -
