// Go with no C allocator.
package main

var kept [][]byte

//go:noinline
func hoard() {
	block := make([]byte, 1<<20)
	for i := range block {
		block[i] = 1
	}
	kept = append(kept, block)
}

func main() {
	for i := 0; i < 16; i++ {
		hoard()
	}
}
