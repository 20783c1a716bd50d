# PgBouncer in front of a PostgreSQL of ours, pooling by transaction with two connections.

STOP_SIGNAL=TERM
set_postgres_prefix

# configure_pooler POSTGRES_DIR
configure_pooler() {
    [[ -s $1/port ]] || die "$1 holds no PostgreSQL server. Start it first."
    cat >"$DIR/pgbouncer.ini" <<EOF
[databases]
* = host=127.0.0.1 port=$(<"$1/port") user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $(keep_port "$DIR/port")
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_login_retry = 1
EOF
}

boot() {
    local root libraries
    [[ -s $DIR/pgbouncer.ini ]] || die "$DIR holds no pooler. Make one with \`scripts/server pgbouncer front\`."
    root=$("$SCRIPTS/install" pgbouncer)
    libraries=$(printf '%s:' "$root"/usr/lib/*-linux-gnu)
    # Its user may be unable to enter $DIR, so it is given the file already open.
    chmod 644 "$DIR/pgbouncer.ini"
    exec 8<"$DIR/pgbouncer.ini"
    launch "${AS_POSTGRES[@]}" env PATH="$root/usr/sbin:$PATH" LD_LIBRARY_PATH="${libraries%:}" pgbouncer /dev/fd/8
}

is_ready() { grep -q 'process up' "$DIR/log"; }

address() { echo "postgres://postgres@127.0.0.1:$(<"$DIR/port")/postgres"; }
