# A run whose commands and servers all end with it, however it ends.

# The cleaner waits for a pipe that only this shell holds, so even kill -9 sets it to work. In a
# session of its own, it is out of reach of a second Ctrl-C.
begin_run() {
    mkdir -p "$ROOT/.dev"
    RUN=$(mktemp -d "$ROOT/.dev/run.XXXXXX")
    chmod 755 "$RUN"
    export TIDEMARK_DEV_STARTED=$RUN/started
    : >"$TIDEMARK_DEV_STARTED"
    exec 6> >(exec setsid "$SCRIPTS/clean-run" "$RUN")
    CLEANER=$!
    trap end_run EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
}

end_run() {
    trap '' HUP INT TERM
    exec 6>&-
    wait "$CLEANER"
}

# Runs COMMAND as a session, by which the cleaner finds even its orphans. It runs in the background
# because bash holds back traps during a foreground command; env undoes the ignoring of SIGINT.
step() {
    local status=0
    setsid env --default-signal=INT,QUIT "$@" 6>&- &
    echo "$!" >"$RUN/session"
    wait "$!" || status=$?
    return "$status"
}

# Starts the named servers and exports their addresses.
start_fresh_servers() {
    say "starting fresh servers: ${*:-none}"
    step "$SCRIPTS/start-servers" "$RUN" "$@"
    # shellcheck source=/dev/null
    source "$RUN/env"
    export TIDEMARK_DEV_SERVERS=$RUN
}

# Cargo reads a relative CARGO_TARGET_DIR from the working folder, which is about to change.
enter_checkout() {
    if [[ -n ${CARGO_TARGET_DIR:-} ]]; then
        CARGO_TARGET_DIR=$(realpath -m "$CARGO_TARGET_DIR")
    fi
    cd "$ROOT" || exit
}

# The user's settings are for the user's own pipeline.
forget_users_settings() {
    local name
    for name in "${!TIDEMARK_@}"; do
        [[ $name == TIDEMARK_DEV_* ]] || unset "$name"
    done
}
