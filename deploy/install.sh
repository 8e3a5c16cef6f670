#!/bin/sh
# Installs or upgrades corelet as a systemd service, and starts it. Running pods are not touched.
set -eu
umask 022

deploy=$(dirname "$(readlink -f "$0")")
prefix=/opt/corelet
units=/etc/systemd/system
config=/etc/corelet/config.yaml
python=${PYTHON:-python3}

usage() {
    cat <<USAGE
Usage: $0 [--shim nri|cri-proxy [--kubelet-config PATH]...] [--wheel FILE]

  --shim NAME            Run beside a kubelet, through this shim. Without it a first install is
                         standalone, and an upgrade keeps its shim.
  --kubelet-config PATH  The kubelet's file or drop-in folder (/var/lib/kubelet/config.yaml).
  --wheel FILE           Install this wheel instead of the checkout.

PYTHON names the interpreter, 3.11 or later. pip's own settings say where packages come from.
USAGE
}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

add_kubelet_config() {
    case $1 in
    [!/]* | "" | *[!A-Za-z0-9/._-]*) fail "$1: give an absolute path of letters, digits and ._-" ;;
    esac
    [ -e "$1" ] || fail "$1 does not exist: name the kubelet's file with --kubelet-config"
    kubelet_flags="$kubelet_flags --config $1"
}

install_program() {
    if ! "$prefix/bin/python" -c 'import pip' 2>/dev/null; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "$python is not Python 3.11 or later: set PYTHON to one that is"
        case $("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))') in
        /home/* | /root/*) fail "the service cannot see home folders: set PYTHON to the system's" ;;
        esac
        "$python" -m venv --clear "$prefix" || fail "on Debian and Ubuntu, install python3-venv"
    fi
    "$prefix/bin/python" -m pip install --quiet "$source"
    ln -sfn "$prefix/bin/corelet" /usr/local/bin/corelet
    install -m 755 "$deploy/uninstall.sh" "$prefix/uninstall.sh"
}

use_kubelet_mode() {
    sed -i 's/^\(  *mode:\) .*/\1 kubelet/' "$config"
    mkdir -p "$units/corelet.service.d"
    printf '[Service]\nExecStart=\nExecStart=/usr/local/bin/corelet serve%s --config %s\n' \
        "$kubelet_flags" "$config" >"$units/corelet.service.d/kubelet.conf"
}

source=$(dirname "$deploy")
shim=
kubelet_flags=
while [ $# -gt 0 ]; do
    case $1:$# in
    -h:* | --help:*) usage && exit ;;
    *:1) usage >&2 && exit 2 ;;
    --shim:*) shim=$2 ;;
    --kubelet-config:*) add_kubelet_config "$2" ;;
    --wheel:*) source=$(readlink -e "$2") || fail "$2 does not exist" ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift 2
done

services=corelet.service
for unit in "$deploy"/corelet-*.service; do
    unit=${unit##*/}
    if [ "$unit" = "corelet-$shim.service" ] || [ -e "$units/$unit" ]; then
        [ "$services" = corelet.service ] || fail "another shim is installed: uninstall first"
        services="$services $unit"
    fi
done
if [ -n "$shim" ]; then
    [ -f "$deploy/corelet-$shim.service" ] || fail "there is no shim called $shim"
    [ -n "$kubelet_flags" ] || add_kubelet_config /var/lib/kubelet/config.yaml
    [ ! -e "$config" ] || grep -q '^  *mode: ' "$config" ||
        fail "$config needs a line 'mode: kubelet' under 'corelet:'"
elif [ -n "$kubelet_flags" ]; then
    fail "--kubelet-config needs --shim"
fi
[ "$(id -u)" = 0 ] || fail "run this as root"
[ -d /run/systemd/system ] || fail "systemd is not running: start 'corelet serve' some other way"

install_program
[ -e "$config" ] || install -D -m 644 "$deploy/config.yaml" "$config"
[ -z "$shim" ] || use_kubelet_mode
for unit in $services; do
    install -m 644 "$deploy/$unit" "$units/$unit"
done
# shellcheck disable=SC2086 # Unit names have no spaces. Enabling also reloads systemd.
systemctl enable --quiet $services
for unit in $services; do
    if ! systemctl restart "$unit"; then
        journalctl --no-pager --output=cat --lines=15 --unit="$unit" >&2
        fail "$unit is installed, but did not start"
    fi
done
echo "corelet is running. Try: corelet status. To remove it: $prefix/uninstall.sh"
