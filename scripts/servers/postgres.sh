# PostgreSQL. DIR/bin links to the programs that made the data, so a restart keeps its version.
source "$SCRIPTS/lib/outside-data.sh"

STOP_SIGNAL=INT # Fast shutdown: TERM would wait for every client to leave.
set_postgres_prefix
# The caller's libpq settings are meant for some other server.
unset PGHOST PGHOSTADDR PGPORT PGUSER PGDATABASE PGSERVICE PGOPTIONS PGSSLMODE PGTARGETSESSIONATTRS

locate() {
    BIN=$(readlink -f "$DIR/bin")
    DATA=$(readlink -f "$DIR/data")
}

# Runs a PostgreSQL program from a folder that its user can enter.
run() { (cd / && "${AS_POSTGRES[@]}" "$BIN/$1" "${@:2}" 9>&-); }

# create_cluster BIN PROGRAM ARGS...: fills the data folder. It appears only once it is whole.
create_cluster() {
    ln -sfn "$1" "$DIR/bin"
    sweep_outside_data
    [[ -L $DIR/data ]] || postgres_can_enter "$DIR" || make_outside_data "$DIR"
    locate
    rm -rf "$DATA.new"
    install -d -m 700 -o "$(postgres_user)" "$DATA.new"
    run "${@:2}" --no-sync --pgdata "$DATA.new" >"$DIR/log" 2>&1 || die_with_log "$2 failed"
    # A standby has its primary's settings already.
    [[ $2 != initdb ]] || cat "$SCRIPTS/servers/postgresql.conf" >>"$DATA.new/postgresql.conf"
    [[ ! -d $DIR/tls ]] || require_tls "$DATA.new"
    mv -T "$DATA.new" "$DATA"
}

# The files go into the data folder, so that a standby gets them too.
require_tls() {
    install -m 600 -o "$(postgres_user)" "$DIR"/tls/{ca.crt,server.crt,server.key} "$1"
    printf '%s\n' "ssl = on" "ssl_ca_file = 'ca.crt'" >>"$1/postgresql.conf"
    cat "$SCRIPTS/servers/pg_hba.secure.conf" >"$1/pg_hba.conf"
}

clone_primary() {
    [[ ! -e $DIR/data/PG_VERSION ]] || return 0
    [[ -s $1/port && -L $1/bin ]] || die "$1 holds no PostgreSQL server. Start the primary first."
    create_cluster "$(readlink "$1/bin")" pg_basebackup --host 127.0.0.1 --port "$(<"$1/port")" \
        --username postgres --checkpoint fast --write-recovery-conf
}

boot() {
    local bin port
    if [[ ! -e $DIR/data/PG_VERSION ]]; then
        bin=$("$SCRIPTS/install" postgres)
        create_cluster "$bin" initdb --username postgres --auth trust --encoding UTF8 --locale C.UTF-8
    fi
    locate
    port=$(keep_port "$DIR/port")
    # Where nothing reaps orphans, a killed server stays a zombie, which PostgreSQL takes for alive.
    if [[ -f $DATA/postmaster.pid ]] && ! birth_of "$(head -n 1 "$DATA/postmaster.pid")" >/dev/null; then
        rm "$DATA/postmaster.pid"
    fi
    # DIR/locales names a folder of locales beyond the system's.
    if [[ -f $DIR/locales ]]; then
        LOCPATH=$(<"$DIR/locales")
        export LOCPATH
    fi
    cd /
    launch "${AS_POSTGRES[@]}" "$BIN/postgres" -D "$DATA" -p "$port"
}

is_ready() {
    "$DIR/bin/pg_isready" --quiet --host 127.0.0.1 --port "$(<"$DIR/port")" --username postgres
}

address() { echo "postgres://postgres@127.0.0.1:$(<"$DIR/port")/postgres"; }

# postgres_tool DIR PROGRAM ARGS...
postgres_tool() {
    DIR=$(realpath -m "$1")
    [[ -e $DIR/data/PG_VERSION ]] || die "$DIR holds no PostgreSQL server. Start it first."
    locate
    [[ -x $BIN/$2 ]] || die "there is no program '$2' in $BIN"
    local arg args=()
    for arg in "${@:3}"; do
        # The server's user may be unable to follow the link.
        [[ $arg != "${1%/}/data" && $arg != "$DIR/data" ]] || arg=$DATA
        args+=("$arg")
    done
    postgres_can_enter "$PWD" || cd /
    PGPORT=$(<"$DIR/port")
    export PGDATA=$DATA PGHOST=127.0.0.1 PGPORT PGUSER=postgres
    ((EUID != 0)) || export HOME=$DATA
    exec "${AS_POSTGRES[@]}" "$BIN/$2" "${args[@]}"
}
