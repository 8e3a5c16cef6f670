#!/bin/sh
# Stops corelet, and removes what install.sh put on this node. Running pods keep running.
set -eu

prefix=/opt/corelet
units=/etc/systemd/system

case $* in
"") purge=false ;;
--purge) purge=true ;;
*)
    echo "Usage: $0 [--purge]" >&2
    echo "  --purge  Also remove the configuration and the state." >&2
    exit 2
    ;;
esac
if [ "$(id -u)" != 0 ]; then
    echo "uninstall.sh: run this as root" >&2
    exit 1
fi
if [ -e "$units/corelet-cri-proxy.service" ]; then
    kubelet_files=$(grep -so ' /[^ ]*' "$units/corelet.service.d/kubelet.conf" || true)
    # shellcheck disable=SC2086 # install.sh accepts no path with a space.
    using=$(grep -rls '^[^#]*/run/corelet-cri/' $kubelet_files /var/lib/kubelet/*.env || true)
    if [ -n "$using" ]; then
        echo "uninstall.sh: first point the kubelet back at its runtime, in $using" >&2
        exit 1
    fi
fi

for unit in corelet-nri.service corelet-cri-proxy.service corelet.service; do
    if [ -e "$units/$unit" ]; then
        systemctl disable --quiet --no-reload "$unit"
        systemctl stop "$unit"
        systemctl reset-failed "$unit" 2>/dev/null || true
        rm "$units/$unit"
    fi
done
if [ -x "$prefix/bin/corelet" ]; then
    # Beside a kubelet, reset needs the daemon's own flags to find the kubelet's cgroups.
    flags=$(sed -n 's/^ExecStart=.* serve//p' "$units/corelet.service.d/kubelet.conf" 2>/dev/null || true)
    # shellcheck disable=SC2086
    if ! "$prefix/bin/corelet" reset $flags; then
        echo "uninstall.sh: corelet is stopped, but not removed. Mend the above and run this again" >&2
        exit 1
    fi
fi
rm -f "$units/corelet.service.d/kubelet.conf"
rmdir "$units/corelet.service.d" 2>/dev/null || true
systemctl daemon-reload

if [ "$(readlink /usr/local/bin/corelet)" = "$prefix/bin/corelet" ]; then
    rm /usr/local/bin/corelet
fi
rm -rf "$prefix" /run/corelet
if $purge; then
    rm -rf /etc/corelet /var/lib/corelet
    echo "corelet is removed."
else
    echo "corelet is removed. Its configuration and state stay in /etc/corelet and /var/lib/corelet."
fi
