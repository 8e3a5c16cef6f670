#!/bin/sh
# Print the CPUs and the CPU quota that the kernel gives this process.
set -eu
grep Cpus_allowed_list /proc/self/status
v1=$(sed -En 's/^[0-9]+:([^:]*,)?cpu(,[^:]*)?://p' /proc/self/cgroup)
if [ -n "$v1" ]; then
    cd "/sys/fs/cgroup/cpu$v1"
    echo "quota and period:  $(cat cpu.cfs_quota_us) $(cat cpu.cfs_period_us)"
else
    echo "quota and period:  $(cat "/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/cpu.max")"
fi
