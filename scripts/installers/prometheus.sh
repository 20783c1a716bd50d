# Prometheus and promtool, for the tests. The installer prints the folder that holds both.

# Unpacked, not installed: that needs no root, and the package would start a service of its own.
unpack_prometheus() {
    local advice="Put prometheus and promtool in one folder on PATH, then try again." packages=(prometheus) package
    have apt-get || die "the tests need Prometheus. $advice"
    if can_apt; then apt_update; fi
    # Debian 13 made promtool a package of its own.
    if [[ -n $(apt-cache search --names-only '^promtool$') ]]; then packages+=(promtool); fi
    mkdir -p "$1"
    (cd "$1" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${packages[@]}") ||
        die "apt-get could not download Prometheus. $advice"
    for package in "$1"/*.deb; do dpkg --extract "$package" "$1"; done
    rm "$1"/*.deb
}

install_prometheus() {
    local folder
    if have prometheus && folder=$(dirname "$(command -v prometheus)") && [[ -x $folder/promtool ]]; then
        echo "$folder"
    else
        folder=$(cached "$CACHE/prometheus" unpack_prometheus)
        echo "$folder/usr/bin"
    fi
}
