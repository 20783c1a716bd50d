# When the postgres user cannot enter a server's folder (one under /root, say), the data lives
# in /var/tmp, and DIR/data links to it.

make_outside_data() {
    local home
    home=$(mktemp -d /var/tmp/tidemark-postgres.XXXXXXXX)
    chmod 755 "$home"
    ln -s "$home/data" "$1/data"
    # Written last: the sweep leaves a folder alone until it has this link.
    ln -s "$1/data" "$home/owner"
}

# Deletes the data of stopped servers whose own folder has been deleted.
sweep_outside_data() {
    local home pid
    for home in /var/tmp/tidemark-postgres.*; do
        [[ -O $home && ! -L $home && -L $home/owner ]] || continue
        [[ $(readlink "$(readlink "$home/owner")") != "$home/data" ]] || continue
        pid=$(head -n 1 "$home/data/postmaster.pid" 2>/dev/null) || pid=none
        birth_of "$pid" >/dev/null || rm -rf "$home" 2>/dev/null || true
    done
}
