# Finding, awaiting and ending processes. Ids are reused, so a process is named by its id and birth.

# Prints the boot and the clock tick at which PID began. Fails if it has ended.
birth_of() {
    local stat boot fields
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    read -ra fields <<<"${stat##*) }"
    # A zombie has ended, unless other threads of it still hold its files and ports.
    [[ ${fields[0]} != [ZX] || ${fields[17]} -gt 1 ]] || return 1
    read -r boot </proc/sys/kernel/random/boot_id
    echo "$boot/${fields[19]}"
}

is_alive() { [[ -n $2 && $(birth_of "$1") == "$2" ]]; }

has_ended() { ! is_alive "$@"; }

# wait_until SECONDS COMMAND...
wait_until() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

# Stops PID and its descendants and prints their ids. A stopped parent cannot fork behind our back.
freeze_tree() {
    local child
    kill -STOP "$1" 2>/dev/null || return 0
    echo "$1"
    for child in $(pgrep -P "$1"); do
        freeze_tree "$child"
    done
}

# kill_tree PID BIRTH. Goes by parentage, as each PostgreSQL backend leads its own process group.
kill_tree() {
    is_alive "$1" "$2" || return 0
    local pid
    local -A births=()
    for pid in $(freeze_tree "$1"); do
        births[$pid]=$(birth_of "$pid") || true
    done
    kill -KILL "${!births[@]}" 2>/dev/null || true
    for pid in "${!births[@]}"; do
        wait_until 60 has_ended "$pid" "${births[$pid]}" || die "process $pid outlived kill -9"
    done
}

# end_process PID BIRTH SIGNAL: asks first, and kills after 30 seconds.
end_process() {
    is_alive "$1" "$2" || return 0
    kill "-$3" "$1" 2>/dev/null || true
    kill -CONT "$1" 2>/dev/null || true
    wait_until 30 has_ended "$1" "$2" || kill_tree "$1" "$2"
}
