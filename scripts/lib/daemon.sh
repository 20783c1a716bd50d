# The life of one server, whose state is in $DIR.
source "$SCRIPTS/lib/process.sh"

port_is_taken() {
    grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6
}

# Prints the port kept in FILE, choosing one on first use. It lies below the range that the kernel
# gives to outgoing connections, one of which could take it while the server is down.
keep_port() {
    local port
    if [[ ! -s $1 ]]; then
        # The server's other ports are not bound yet.
        while port=$(shuf -i 12000-32000 -n 1) && { port_is_taken "$port" || grep -qsx "$port" "$DIR"/*port; }; do :; done
        echo "$port" >"$1"
    fi
    port=$(<"$1")
    if port_is_taken "$port"; then
        die "another program listens on port $port. Stop it, or delete $1 to get a new port."
    fi
    echo "$port"
}

# Sets PID and BIRTH, and succeeds if that process still runs.
is_running() {
    PID='' BIRTH=''
    [[ -s $DIR/pid && -s $DIR/birth ]] || return 1
    PID=$(<"$DIR/pid") BIRTH=$(<"$DIR/birth")
    is_alive "$PID" "$BIRTH"
}

# Starts COMMAND in a session of its own, holding none of the caller's pipes and not our lock.
launch() {
    [[ ! -f $DIR/log ]] || mv "$DIR/log" "$DIR/log.previous"
    : >"$DIR/log"
    setsid "$@" </dev/null >>"$DIR/log" 2>&1 9>&- &
    PID=$!
    disown
    BIRTH=$(birth_of "$PID") || true
    # scripts/clean-run ends whatever is listed here, even if a test has deleted $DIR.
    [[ -z ${TIDEMARK_DEV_STARTED:-} ]] || echo "$KIND $PID $BIRTH" >>"$TIDEMARK_DEV_STARTED"
    echo "$BIRTH" >"$DIR/birth"
    echo "$PID" >"$DIR/pid"
}

die_with_log() {
    # A broker logs hundreds of lines after the error that stops it.
    grep -a -m 3 -A 4 -E ' (ERROR|FATAL) ' "$DIR/log" >&2 || true
    tail -n 25 "$DIR/log" >&2
    die "$1 (log: $DIR/log)"
}

is_ready_or_die() {
    is_alive "$PID" "$BIRTH" || die_with_log "$KIND stopped while starting"
    is_ready
}

start_server() {
    is_running || boot
    if ! wait_until 180 is_ready_or_die; then
        kill_tree "$PID" "$BIRTH"
        die_with_log "$KIND was not ready after 180 seconds"
    fi
    address
}

stop_server() {
    if is_running; then end_process "$PID" "$BIRTH" "$STOP_SIGNAL"; fi
    rm -f "$DIR/pid" "$DIR/birth"
}

kill_server() {
    if is_running; then kill_tree "$PID" "$BIRTH"; fi
    rm -f "$DIR/pid" "$DIR/birth"
}
