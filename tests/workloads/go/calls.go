// Go that keeps blocks of C's beside its own. One is allocated after C has called back into Go, and
// the goroutine's stack has moved and been used again.
package main

// void *keep_in_c(void);
// void *keep_after_callback(void);
import "C"

import (
	"os"
	"runtime"
)

var kept [][]byte

//go:noinline
func deepen(depth int) byte {
	var pad [256]byte
	pad[depth%len(pad)] = 1
	if depth > 0 {
		pad[0] = deepen(depth - 1)
	}
	return pad[(depth+1)%len(pad)]
}

//export moveStack
func moveStack() {
	deepen(4000)
	done := make(chan byte)
	for depth := 0; depth < 64; depth++ {
		go func(depth int) { done <- deepen(depth) }(depth)
	}
	for depth := 0; depth < 64; depth++ {
		<-done
	}
}

//go:noinline
func callC() {
	C.keep_in_c()
	C.keep_after_callback()
}

//go:noinline
func keepInGo() {
	kept = append(kept, make([]byte, 16<<20))
}

func gate() {
	os.Stdout.Write([]byte{'.'})
	os.Stdin.Read(make([]byte, 1))
}

func main() {
	gate()
	done := make(chan bool)
	go func() {
		callC()
		done <- true
	}()
	<-done
	keepInGo()
	runtime.GC()
	gate()
}
