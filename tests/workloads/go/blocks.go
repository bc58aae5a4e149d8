// The C of calls.go. A file that exports a function may only declare others.
package main

// #include <stdlib.h>
// void moveStack(void);
// void *keep_in_c(void) { void *volatile block = malloc(111); return block; }
// void *keep_after_callback(void) { moveStack(); void *volatile block = malloc(222); return block; }
import "C"
