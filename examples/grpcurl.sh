#!/bin/sh
# A whole session with no Python: only grpcurl, jq and proto/. Start `thunkd serve`, then: grpcurl.sh [HOST:PORT]
set -eu

address=${1:-127.0.0.1:7070}
protos=$(dirname "$0")/../proto/thunkd_proto

# call METHOD REQUEST [JQ OPTIONS...], where REQUEST is a jq expression.
call() {
    method=$1 request=$2
    shift 2
    jq --null-input --arg session "${session-}" "$@" "$request" |
        grpcurl -plaintext -import-path "$protos" -proto service.proto -d @ "$address" "thunkd.v1.Thunkd/$method"
}

hlo='HloModule matrix_times_vector
ENTRY main {
  matrix = s32[2,3] parameter(0)
  vector = s32[3] parameter(1)
  ROOT product = s32[2] dot(matrix, vector), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}'

# Arrays are dense, row-major and little-endian, and JSON carries bytes as base64.
matrix=$(printf '\1\0\0\0\2\0\0\0\3\0\0\0\4\0\0\0\5\0\0\0\6\0\0\0' | base64)
vector=$(printf '\1\0\0\0\12\0\0\0\144\0\0\0' | base64)

opened=$(call OpenSession '{}')
session=$(echo "$opened" | jq -r .session)
trap 'call CloseSession "{\$session}" >/dev/null' EXIT
echo "device: $(echo "$opened" | jq -r .device.name)"

compiled=$(call Compile '{$session, source: {module: ($hlo | @base64)}}' --arg hlo "$hlo")
echo "cache: $(echo "$compiled" | jq -r .info.cache)"

# The matrix stays on the device for any number of runs. The vector travels with the call.
stored=$(call Put '{$session, array: {type: {element_type: "S32", dims: [2, 3]}, $data}}' --arg data "$matrix")
executed=$(call Execute '{
    $session,
    executable: $compiled.executable,
    arguments: [{buffer: $stored.buffer}, {array: {type: {element_type: "S32", dims: [3]}, $data}}]
}' --argjson compiled "$compiled" --argjson stored "$stored" --arg data "$vector")

product=$(echo "$executed" | jq -r '.results[0].array.data' | base64 --decode | od -A n -t d4 | xargs)
echo "[[1 2 3] [4 5 6]] x [1 10 100] = [$product]"
