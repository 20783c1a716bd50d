# Programs from conda-forge. Each installer prints their bin folder.

# install_conda NAME PINS...
install_conda() {
    local prefix
    prefix=$(cached "$CACHE/$1-$(fingerprint <<<"${*:2}")" make_conda_prefix "${@:2}")
    echo "$prefix/bin"
}

make_conda_prefix() {
    local installer
    installer=$(install_venv conda)
    "$installer/bin/python" "$SCRIPTS/conda_install.py" "$@" ||
        die "could not install ${*:2} from conda-forge; the messages are above"
}

install_helm() { install_conda helm kubernetes-helm=4.2.0; }

install_helm3() { install_conda helm3 kubernetes-helm=3.19.0; }

install_kubernetes() {
    # For the API server's certificate.
    have openssl || apt_install openssl
    install_conda kubernetes kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
}

install_cargo_deny() { install_conda cargo-deny cargo-deny=0.19.0; }
