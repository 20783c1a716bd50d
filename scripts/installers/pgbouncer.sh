# PgBouncer, for the tests. The installer prints the folder that its files lie under.

# Unpacked, not installed: that needs no root, and the package would start a service of its own.
unpack_pgbouncer() {
    have apt-get || die "the tests need pgbouncer. Install it, then try again."
    if can_apt; then apt_update; fi
    local packages package
    mapfile -t packages < <(apt-get --simulate --no-install-recommends install pgbouncer | awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }')
    mkdir -p "$1"
    (cd "$1" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download pgbouncer "${packages[@]}" >&2) ||
        die "apt-get could not download pgbouncer. Install it, then try again."
    for package in "$1"/*.deb; do dpkg --extract "$package" "$1"; done
}

install_pgbouncer() {
    if [[ -x /usr/sbin/pgbouncer ]] || have pgbouncer; then
        echo /
    else
        cached "$(cache_open_to_postgres)/pgbouncer" unpack_pgbouncer
    fi
}
