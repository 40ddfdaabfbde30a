version: v2
clean: true
inputs:
  - directory: ../../proto
    exclude_paths: [../../proto/sojourn/v1/node.proto] # only servers call it
plugins:
  - local: protoc-gen-ts_proto
    out: src/gen
    strategy: all
    opt:
      - outputServices=grpc-js
      - oneof=unions-value
      - outputJsonMethods=false
      - importSuffix=.js
      - useExactTypes=false
