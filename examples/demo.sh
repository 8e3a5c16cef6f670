#!/bin/sh
# A tour of corelet through its command line: `make demo`. It keeps to a temporary folder and a
# cgroup of its own, and removes both.
set -eu
cd "$(dirname "$0")"

folder=$(mktemp -d)
cgroup=/coreletdemo$$
daemon=
export CORELET_SOCKET="$folder/corelet.sock"

say() { printf '\n== %s\n' "$*"; }
show() { printf '\n$ %s\n' "$*"; "$@"; }

start() {
    corelet serve --metrics-address 127.0.0.1:0 "$@" 2>"$folder/log" &
    daemon=$!
    until grep -qs '"event": "serving"' "$folder/log"; do
        kill -0 "$daemon" 2>/dev/null || { cat "$folder/log" >&2; exit 1; }
        sleep 0.1
    done
}

stop() {
    [ -z "$daemon" ] || { kill "$daemon" 2>/dev/null && wait "$daemon"; } || true
    daemon=
}

clean_up() {
    stop
    [ ! -d /run/systemd/system ] || [ "$(id -u)" != 0 ] || systemctl stop "${cgroup#/}.slice" || true
    for top in "/sys/fs/cgroup$cgroup" /sys/fs/cgroup/*"$cgroup" /sys/fs/cgroup/*"$cgroup.slice"; do
        [ ! -d "$top" ] || find "$top" -depth -type d -exec rmdir {} +
    done
    rm -rf "$folder"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

say "Three pods of init 1 + main 2, on a machine of 8 CPUs"
start --state-dir "$folder/state" --topology eight-cpus.lscpu --cgroup-driver none
show corelet apply three-pods.yaml
show corelet status

say "They hold six CPUs, not seven, so one more pod fits"
show corelet apply one-more-pod.yaml

say "The state file, in the kubelet's format"
show corelet state verify "$folder/state/cpu_manager_state"
sed 's/"data":".*","checksum"/"data":"...","checksum"/' "$folder/state/cpu_manager_state" |
    python3 -m json.tool --indent 2

say "Metrics"
address=$(sed -n 's/.*"metrics": "\([^"]*\)".*/\1/p' "$folder/log")
no_proxy='*' python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())' \
    "http://$address/metrics" | grep -E '^corelet_(init_cpus_reused|cpu_manager_exclusive)'
stop

if [ "$(id -u)" != 0 ] || [ "$(nproc)" -lt 2 ] ||
    { [ ! -w /sys/fs/cgroup/cpuset ] && [ ! -w /sys/fs/cgroup/cgroup.subtree_control ]; }; then
    say "Done. With root, two CPUs and writable cgroups, the demo also pins a real process."
    exit
fi

say "Now on this machine: what the kernel tells a pinned process, and one limited to 417m"
start --state-dir "$folder/real-state" --cgroup-root "$cgroup"
show corelet run --cpu 1 -- ./limits.sh
show corelet run --cpu 417m -- ./limits.sh
say "Done."
