# What the Rust build needs: librdkafka is compiled from source.

has_header() { gcc -E -x c - <<<"#include <$1>" >/dev/null 2>&1; }

install_rust_tools() {
    local missing=()
    have gcc || missing+=(gcc)
    have g++ || missing+=(g++)
    have make || missing+=(make)
    have pkg-config || missing+=(pkg-config)
    has_header stdio.h || missing+=(libc6-dev)
    has_header openssl/ssl.h || missing+=(libssl-dev)
    has_header zlib.h || missing+=(zlib1g-dev)
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
    have cargo || die "cargo is missing. Install Rust with rustup (Debian's cargo is too old), then try again."
}
