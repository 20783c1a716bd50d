# The three servers together, each in its own folder under one parent.

# Starts them side by side, and writes their addresses to PARENT/env.
start_all() {
    local kind job jobs=() failed=0
    mkdir -p "$1"
    for kind in "${SERVERS[@]}"; do
        mkdir -p "$1/$kind"
        "$SCRIPTS/server" "$kind" start "$1/$kind" >"$1/$kind/address" 7>&- &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do
        wait "$job" || failed=1
    done
    ((failed == 0)) || die "a server did not start; the cause is above"
    for kind in "${SERVERS[@]}"; do
        echo "export ${ADDRESS_VARIABLE[$kind]}=$(<"$1/$kind/address")"
    done >"$1/env.new"
    echo "export TIDEMARK_TEST_SERVERS=1" >>"$1/env.new"
    mv "$1/env.new" "$1/env"
}

stop_all() {
    local kind job jobs=() failed=0
    for kind in "${SERVERS[@]}"; do
        "$SCRIPTS/server" "$kind" stop "$1/$kind" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do
        wait "$job" || failed=1
    done
    return "$failed"
}
