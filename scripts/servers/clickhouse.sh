# The ClickHouse engine behind the HTTP front in scripts/clickhouse_front.

STOP_SIGNAL=TERM

boot() {
    local venv ports
    venv=$("$SCRIPTS/install" clickhouse)
    ports=("$(keep_port "$DIR/port")")
    [[ ! -d $DIR/tls ]] || ports+=("$(keep_port "$DIR/https-port")")
    cd "$DIR" || exit
    launch env PYTHONPATH="$SCRIPTS" "$venv/bin/python" -B -u -m clickhouse_front "${ports[@]}"
}

is_ready() { grep -q '^Ready for connections' "$DIR/log"; }

address() { echo "http://127.0.0.1:$(<"$DIR/port")"; }
