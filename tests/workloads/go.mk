# For tests/trace/go.rs and the benchmark. scripts/test-gos makes `go-programs` with other releases.
GO ?= go
GO_PROGRAMS := $(addprefix go-,sessions sessions-stripped sessions-pprof calls)
PROGRAMS += $(GO_PROGRAMS) go-service
GO_BUILD = GOCACHE=$(OUT).go $(GO) build -o $@

go-programs: $(addprefix $(OUT)/,$(GO_PROGRAMS))

$(OUT)/go-sessions: go/sessions.go
	CGO_ENABLED=0 $(GO_BUILD) $^
$(OUT)/go-sessions-stripped: go/sessions.go
	CGO_ENABLED=0 $(GO_BUILD) -ldflags='-s -w' $^
$(OUT)/go-sessions-pprof: go/sessions.go go/pprof.go
	CGO_ENABLED=0 $(GO_BUILD) -ldflags='-s -w' $^
$(OUT)/go-calls: go/calls.go go/blocks.go
	CGO_ENABLED=1 $(GO_BUILD) -ldflags='-s -w' $^
$(OUT)/go-service: go/service.go
	CGO_ENABLED=0 $(GO_BUILD) $^
