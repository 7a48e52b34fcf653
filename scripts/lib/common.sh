# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the repository.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# shellcheck disable=SC2034 # For the scripts that source this.
build_dir=$(realpath -m "${SHUNT_BUILD_DIR:-$target/release}")
# The product, and the stand-in through which the tests reach a card.
# shellcheck disable=SC2034
release_build=(cargo build --quiet --release -p shunt-cli -p shunt-preload -p shunt-stand-in)
# Settings from the caller's shell must not reach what is tested or timed.
unset "${!SHUNT_@}"

say() { printf '== %s\n' "$*" >&2; }

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# need_root REASON: says what root is for, and fails early if it cannot be had.
need_root() {
    say "Root is needed $1."
    ((EUID == 0)) || sudo true || die "run this as root, or as a user who may use sudo"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo env "PATH=$PATH" "$@"
    fi
}

need_rust() {
    command -v cargo >/dev/null || die "cargo is not on PATH; install Rust from https://rustup.rs"
}

# need_packages PACKAGE[:COMMAND]...: installs those that are missing. One whose COMMAND is on PATH
# counts as present, wherever that came from.
need_packages() {
    local entry missing=()
    for entry; do
        if [[ $entry == *:* ]]; then
            command -v "${entry#*:}" >/dev/null || missing+=("${entry%:*}")
        elif [[ $(dpkg-query -W -f '${db:Status-Status}' "$entry" 2>/dev/null) != installed ]]; then
            missing+=("$entry")
        fi
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "no apt-get here; install the equivalents of: ${missing[*]}"
    need_root "to install ${missing[*]}"
    as_root scripts/lib/install-packages "${missing[@]}"
}
