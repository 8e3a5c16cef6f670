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

# Beside a kubelet, the files that the daemon reads. install.sh accepts no path with a space.
configs=$(grep -so ' /[^ ]*' "$units/corelet.service.d/kubelet.conf" || true)

if [ -e "$units/corelet-cri-proxy.service" ]; then
    # shellcheck disable=SC2086
    using=$(grep -rls '^[^#]*/run/corelet-cri/' $configs /var/lib/kubelet/*.env || true)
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
    # They tell reset where the kubelet's cgroups are. After `kubeadm reset`, both have gone.
    set --
    for config in $configs; do
        [ ! -e "$config" ] || set -- "$@" --config "$config"
    done
    if ! "$prefix/bin/corelet" reset "$@"; then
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
