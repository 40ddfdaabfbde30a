# Clients and workers in other languages, and the schema as their contract. The Makefile includes this.

NODE_MODULES := examples/typescript/node_modules/.installed
WEB_MODULES := examples/web/node_modules/.installed tests/polyglot/web/node_modules/.installed
BASELINE := proto/baseline.binpb

# Debian ships Go libraries as source, for GOPATH mode, so this build needs no module proxy.
# examples/go/README.md lists the packages.
GO_MODULE := example.com/sojourn-chat
GO_ROOT := $(abspath .cache/go)
GO := GO111MODULE=off GOPATH=$(GO_ROOT):/usr/share/gocode go

.PHONY: example-stubs typescript-stubs go-stubs check-polyglot \
	reference check-reference baseline check-breaking

example-stubs: typescript-stubs go-stubs ## Generate the TypeScript and Go examples' stubs

typescript-stubs: $(NODE_MODULES)
	cd examples/typescript && npm run --silent generate

go-stubs: $(PROTO_TOOLS)
	cd examples/go && buf generate

check-polyglot: $(DEV_ENV) example-stubs $(WEB_MODULES) ## Run those examples, the web clients and the grpcurl page. Needs npm, Go, jq
	cd examples/web && npm run --silent build
	cd examples/typescript && npm run --silent build
	mkdir -p $(dir $(GO_ROOT)/src/$(GO_MODULE))
	ln -sfn $(abspath examples/go) $(GO_ROOT)/src/$(GO_MODULE)
	@! gofmt -l examples/go | grep .
	$(GO) vet $(GO_MODULE) $(GO_MODULE)/session $(GO_MODULE)/worker
	$(GO) build -o examples/go/sojourn-chat $(GO_MODULE)
	$(GO) build -o examples/go/sojourn-worker $(GO_MODULE)/worker
	$(BIN)/pytest tests/polyglot/check_*.py

reference: $(DEV_ENV) $(PROTO_TOOLS) ## Regenerate docs/reference.md from proto/
	$(BIN)/python scripts/generate_reference.py > docs/reference.md

check-reference: $(DEV_ENV) $(PROTO_TOOLS) ## Check that docs/reference.md matches the schema
	@$(BIN)/python scripts/generate_reference.py | diff docs/reference.md - || \
		{ echo 'The reference does not match the schema. Run `make reference`.'; exit 1; }

check-breaking: $(PROTO_TOOLS) ## Check that the schema breaks no client of the baseline
	buf breaking proto --against $(BASELINE)

baseline: $(PROTO_TOOLS) ## Make the present schema that baseline
	buf build proto --exclude-source-info --output $(BASELINE)

$(NODE_MODULES) $(WEB_MODULES): %/node_modules/.installed: %/package.json
	cd $* && npm install --silent --no-audit --no-fund
	@touch $@
