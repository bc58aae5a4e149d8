// For the benchmark: the work of a busy service, without its network. Each request decodes JSON,
// looks in a cache and encodes an answer, so nearly all of its time goes on allocating.
package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
)

type order struct {
	User  string
	Items []string
	Notes map[string]string
}

var cache = map[string]*order{}

func handle(number int) int {
	request := fmt.Sprintf(`{"User":"u%d","Items":["a","b","c"],"Notes":{"text":%q}}`,
		number%20000, strings.Repeat("x", 200+number%800))
	parsed := new(order)
	if err := json.Unmarshal([]byte(request), parsed); err != nil {
		panic(err)
	}
	cache[parsed.User] = parsed
	answer, _ := json.Marshal(parsed)
	return len(answer)
}

// It serves so many requests for each line of its input.
func main() {
	requests, _ := strconv.Atoi(os.Args[1])
	for {
		os.Stdout.Write([]byte{'.'})
		if count, _ := os.Stdin.Read(make([]byte, 1)); count == 0 {
			return
		}
		for number := 0; number < requests; number++ {
			handle(number)
		}
	}
}
