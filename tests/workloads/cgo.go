// Go that calls malloc through cgo while its stacks grow and move.
package main

// #include <stdlib.h>
// __attribute__((noinline)) static void *leak_in_c(void) { void *volatile block = malloc(88); return block; }
import "C"

import "sync"

func grow(depth int) {
	var pad [512]byte
	if depth > 0 {
		grow(depth - 1 + int(pad[depth]))
	}
	C.leak_in_c()
}

func main() {
	var all sync.WaitGroup
	for i := 0; i < 4; i++ {
		all.Add(1)
		go func() { grow(49); all.Done() }()
	}
	all.Wait()
}
