# PgBouncer in front of a PostgreSQL of ours, pooling by transaction with two connections.

STOP_SIGNAL=TERM
set_postgres_prefix

# configure_pooler POSTGRES_DIR: in front of a secure server it wants TLS and SCRAM as well.
configure_pooler() {
    [[ -s $1/port ]] || die "$1 holds no PostgreSQL server. Start it first."
    local data login=user=postgres security='auth_type = any'
    if [[ -d $1/tls ]]; then
        data=$(readlink -f "$1/data")
        login=auth_user=postgres
        security="auth_type = scram-sha-256
auth_file = /dev/null
client_tls_sslmode = require
client_tls_cert_file = $data/server.crt
client_tls_key_file = $data/server.key
server_tls_sslmode = require"
    fi
    cat >"$DIR/pgbouncer.ini" <<EOF
[databases]
* = host=127.0.0.1 port=$(<"$1/port") $login
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $(keep_port "$DIR/port")
unix_socket_dir =
$security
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
