# System packages.

can_apt() { ((EUID == 0)) && have apt-get; }

# The lock covers `update` too, which apt's own timeout does not.
apt_get() {
    DEBIAN_FRONTEND=noninteractive flock /run/tidemark-dev-apt.lock \
        apt-get -qq -o DPkg::Lock::Timeout=300 "$@" </dev/null >&2
}

# One broken source should not stop an install from the others.
apt_update() { apt_get update || true; }

apt_install() {
    can_apt || die "missing: $*. As root, run \`apt-get install $*\` (or your system's equivalent), then try again."
    say "installing $*"
    apt_update
    apt_get install -y --no-install-recommends "$@" || die "apt-get could not install $*"
}

# Prints the folder of a Ruby that has Active Record and its PostgreSQL adapter.
install_rails() {
    /usr/bin/ruby -e 'require "active_record"; require "pg"' 2>/dev/null || apt_install ruby ruby-activerecord ruby-pg
    echo /usr/bin
}
