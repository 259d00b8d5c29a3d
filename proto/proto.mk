# `make proto` regenerates the code beside each .proto file. Generated code rejects a runtime older than its
# generator, so the generator is the oldest release that pyproject.toml allows, in an environment of its own.
PROTOC_ENV := build/protoc
PROTOC := $(PROTOC_ENV)/bin/python -m grpc_tools.protoc --proto_path=proto
PROTO_FILES := $(wildcard proto/thunkd_proto/*.proto)

.PHONY: proto
proto: $(PROTOC_ENV)/ready
	$(PROTOC) --python_out=proto --pyi_out=proto $(PROTO_FILES)
	for file in $$(grep -l '^service ' $(PROTO_FILES)); do $(PROTOC) --grpc_python_out=proto $$file; done

$(PROTOC_ENV)/ready:
	python3 -m venv $(PROTOC_ENV)
	$(PROTOC_ENV)/bin/python -m pip install --quiet grpcio-tools==1.75.1
	touch $@
