# A locale whose money has no decimal places, for the tests. The installer prints a folder for LOCPATH.

compile_locales() {
    local sources=/usr/share/i18n
    mkdir -p "$1"
    if [[ ! -e $sources/locales/ja_JP ]]; then
        unpack_daemon "$1/package" locales
        sources=$1/package$sources
    fi
    I18NPATH=$sources localedef -i ja_JP -f UTF-8 "$1/ja_JP.UTF-8"
}

install_locales() { cached "$(cache_open_to_postgres)/locales" compile_locales; }
