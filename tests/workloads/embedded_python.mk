PROGRAMS += embedded_python.so

$(OUT)/embedded_python.so: embedded_python.c Makefile
	$(CC) $(FLAGS) -shared -fPIC -o $@ $<
