/* Preloaded together with libpython, it runs Python inside any program, on that program's arguments. */
#include <stdlib.h>

int Py_BytesMain(int count, char **arguments);

__attribute__((constructor)) static void run_python(int count, char **arguments) { exit(Py_BytesMain(count, arguments)); }
