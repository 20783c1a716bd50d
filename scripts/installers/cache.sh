# Downloads that all of a user's checkouts share.

# Names a cache entry after its pins, so that checkouts with other pins do not disturb each other.
fingerprint() { sha256sum | cut -c 1-12; }

is_cached() { [[ -e $1/.complete ]]; }

# cached FOLDER FUNCTION ARGS...: has FUNCTION fill FOLDER once, and prints FOLDER. It is built in
# place and marked afterwards, because neither a venv nor a conda prefix survives a rename.
cached() {
    if ! is_cached "$1"; then
        mkdir -p "$(dirname "$1")" || die "cannot write the cache. Set TIDEMARK_DEV_CACHE to a folder of yours."
        (
            flock 8
            is_cached "$1" && exit
            say "installing $1"
            rm -rf "$1"
            "$2" "$1" "${@:3}" >&2
            touch "$1/.complete"
        ) 8>"$1.lock"
    fi
    echo "$1"
}
