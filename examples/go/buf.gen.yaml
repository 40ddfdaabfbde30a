version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/sojourn-chat/gen
inputs:
  - directory: ../../proto
    exclude_paths: [../../proto/sojourn/v1/node.proto] # only servers call it
plugins:
  - local: protoc-gen-go
    out: gen
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: gen
    opt: paths=source_relative
