# Choosing a PostgreSQL. Both installers print its bin folder.

# For each version, conda-forge's newest pgvector that was built against it.
declare -A CONDA_BUILDS=(
    [14]='postgresql=14.23 pgvector=0.3.2'
    [15]='postgresql=15.18 pgvector=0.5.1'
    [16]='postgresql=16.14 pgvector=0.7.4'
    [17]='postgresql=17.10 pgvector=0.8.1'
    [18]='postgresql=18.6 pgvector=0.8.1'
)
read -ra CONDA_PINS <<<"${CONDA_BUILDS[${TIDEMARK_DEV_POSTGRES:-17}]:-}"

major_of() { "$1/postgres" --version | sed -E 's/^[^0-9]*([0-9]+).*/\1/'; }

is_usable() { [[ -x $1/initdb && -x $1/postgres ]] && postgres_can_enter "$1" && (($(major_of "$1") >= 14)); }

has_pgvector() {
    local share
    share=$("$1/pg_config" --sharedir 2>/dev/null) || share=/usr/share/postgresql/$(major_of "$1")
    [[ -e $share/extension/vector.control ]]
}

# Prints the system's first usable bin folder that passes TEST: the one on PATH, then the newest.
find_system() {
    local initdb bin
    while read -r initdb; do
        bin=$(dirname "$(realpath -m "$initdb")")
        if is_usable "$bin" && "$1" "$bin"; then
            echo "$bin"
            return
        fi
    done < <(command -v initdb || true; printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -rV)
    return 1
}

# Root's cache is usually closed to the postgres user, who must run these programs.
cache_open_to_postgres() {
    local folder=$CACHE
    mkdir -p "$folder"
    postgres_can_enter "$folder" || folder=/var/cache/tidemark-dev
    echo "$folder"
}

conda_prefix() { echo "$(cache_open_to_postgres)/postgres-$(fingerprint <<<"${CONDA_PINS[*]}")"; }

# Debian's package would also create and start a cluster of its own, which nobody asked for.
apt_install_postgres() {
    can_apt || apt_install "$@"
    local override=/etc/postgresql-common/createcluster.d/tidemark-dev.conf
    mkdir -p "$(dirname "$override")"
    echo 'create_main_cluster = false' >"$override"
    (
        trap 'rm -f "$override"' EXIT
        apt_install "$@"
    )
}

install_conda_postgres() {
    local prefix
    prefix=$(cached "$(conda_prefix)" make_conda_prefix "${CONDA_PINS[@]}")
    echo "$prefix/bin"
}

is_chosen() { [[ -n ${TIDEMARK_DEV_PG_BIN:-}${TIDEMARK_DEV_POSTGRES:-} ]]; }

chosen_by_user() {
    if [[ -n ${TIDEMARK_DEV_POSTGRES:-} ]]; then
        ((${#CONDA_PINS[@]} > 0)) || die "TIDEMARK_DEV_POSTGRES takes one of: $(printf '%s\n' "${!CONDA_BUILDS[@]}" | sort | xargs)"
        install_conda_postgres
        return
    fi
    is_usable "$TIDEMARK_DEV_PG_BIN" ||
        die "TIDEMARK_DEV_PG_BIN=$TIDEMARK_DEV_PG_BIN must hold initdb and postgres, version 14 or later, and be open to user $(id -un "$(postgres_user)")"
    echo "$TIDEMARK_DEV_PG_BIN"
}

find_pgvector() {
    local prefix
    find_system has_pgvector && return
    prefix=$(conda_prefix)
    is_cached "$prefix" && echo "$prefix/bin"
}

install_postgres() {
    if is_chosen; then
        chosen_by_user
    elif ! find_pgvector && ! find_system true; then
        apt_install_postgres postgresql
        find_system true || die "this system's PostgreSQL is older than 14. Point TIDEMARK_DEV_PG_BIN at a newer one."
    fi
}

# Prints Debian's pgvector package for the installed PostgreSQL, or the newest if none is installed.
debian_pgvector() {
    local bin major='[0-9]+'
    if bin=$(find_system true); then major=$(major_of "$bin"); fi
    apt-cache search --names-only "^postgresql-$major-pgvector\$" 2>/dev/null | cut -d ' ' -f 1 | sort -V | tail -n 1
}

install_pgvector() {
    local package bin
    if is_chosen; then
        bin=$(chosen_by_user)
        has_pgvector "$bin" || say "$bin has no pgvector, so tests of vectors will fail"
        echo "$bin"
        return
    fi
    find_pgvector && return
    if can_apt; then apt_update; fi
    package=$(debian_pgvector) || true
    if [[ -n $package ]] && can_apt; then
        apt_install_postgres "$package"
        find_system has_pgvector || die "$package is installed, but no PostgreSQL has it"
    else
        install_conda_postgres
    fi
}
