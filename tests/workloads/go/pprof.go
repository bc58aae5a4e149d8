// With this file the heap profile is on from the start, and the step "pprof" says what it has.
package main

import (
	"fmt"
	"math"
	"os"
	"runtime"
)

func init() {
	steps["pprof"] = func(int) {
		records := make([]runtime.MemProfileRecord, 1000)
		count, _ := runtime.MemProfile(records, false)
		total := 0.0
		for _, record := range records[:count] {
			if passesThrough(record.Stack(), "main.remember") {
				bytes := float64(record.InUseBytes())
				size := bytes / float64(record.InUseObjects())
				total += bytes / -math.Expm1(-size/float64(runtime.MemProfileRate))
			}
		}
		fmt.Fprintf(os.Stderr, "inuse_space %.0f;\n", total)
	}
}

func passesThrough(stack []uintptr, function string) bool {
	frames := runtime.CallersFrames(stack)
	for {
		frame, more := frames.Next()
		if frame.Function == function || !more {
			return frame.Function == function
		}
	}
}
