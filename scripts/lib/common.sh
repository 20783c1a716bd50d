# Paths and messages that every script shares.
# shellcheck disable=SC2034 # No one script uses every variable.
set -euo pipefail
shopt -s inherit_errexit
unset CDPATH

SCRIPTS=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
ROOT=$(dirname "$SCRIPTS")
CACHE=$(realpath -m "${TIDEMARK_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tidemark-dev}")
# Exported resolved, because a relative path would change its meaning with the working folder.
export TIDEMARK_DEV_CACHE=$CACHE
if [[ -n ${TIDEMARK_DEV_PG_BIN:-} ]]; then
    TIDEMARK_DEV_PG_BIN=$(realpath -m "$TIDEMARK_DEV_PG_BIN")
fi

# rustup's folder is missing from PATH until the user's next login.
if [[ -d ${CARGO_HOME:-$HOME/.cargo}/bin ]]; then
    PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
fi

declare -A ADDRESS_VARIABLE=(
    [postgres]=TIDEMARK_POSTGRES_URL
    [kafka]=TIDEMARK_KAFKA_BROKERS
    [clickhouse]=TIDEMARK_CLICKHOUSE_URL
)
SERVERS=(postgres kafka clickhouse)

say() { printf 'dev: %s\n' "$*" >&2; }

die() {
    say "$@"
    exit 1
}

have() { command -v "$1" >/dev/null; }

# PostgreSQL refuses to run as root, so root runs it as another user.
postgres_user() {
    if ((EUID != 0)); then
        echo "$EUID"
    else
        id -u postgres 2>/dev/null || id -u nobody
    fi
}

# Sets AS_POSTGRES to the words that run a command as that user. setpriv leaves no parent process.
set_postgres_prefix() {
    AS_POSTGRES=(env)
    if ((EUID == 0)); then
        local user
        user=$(postgres_user)
        AS_POSTGRES=(setpriv --reuid "$user" --regid "$(id -g "$user")" --clear-groups)
    fi
}

postgres_can_enter() {
    set_postgres_prefix
    "${AS_POSTGRES[@]}" test -x "$1"
}
