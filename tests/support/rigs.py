"""One way to drive an enforcer on every back end, fake or real, and to play the kubelet there."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from corelet.cgroups.drivers.files import Files
from corelet.cgroups.drivers.names import Names
from corelet.cgroups.drivers.wanted import NodeLimits, PodGrant, Quota, Wanted
from corelet.cgroups.opening import open_enforcer
from corelet.cpumanager.cpuset import CpuSet
from corelet.systemd.bus import Bus
from corelet.systemd.manager import Manager
from support.commands import run
from support.fakes.kernel import HUGE_PAGE, FakeClock, FakeKernel
from support.fakes.systemd import FakeSystemd
from support.fakes.tap import Tap
from support.kernel import V1_CONTROLLERS, CgroupView, allowed_cpus, own_cgroup_root
from support.waiting import wait_until

FAKES = ["fake-v1-cgroupfs", "fake-v2-cgroupfs", "fake-v1-systemd", "fake-v2-systemd"]
# A real systemd is put through reloads, so only the test node's is used.
IN_TEST_NODE = socket.gethostname() == "test-node"
REAL = ["real-cgroupfs", "real-systemd"] if IN_TEST_NODE else ["real-cgroupfs"]


def grant(pod, ids=None, **cpus):
    return PodGrant(pod, {name: CpuSet.parse(text) for name, text in cpus.items()}, ids or {})


def told(grant, *pod_quotas, **container_quotas):
    """Add the quotas that a kubelet meant, in microseconds of 100 ms."""
    return replace(
        grant,
        pod_quotas=tuple(Quota(us, 100_000) for us in pod_quotas),
        container_quotas={name: Quota(us, 100_000) for name, us in container_quotas.items()},
    )


class Rig:
    """`log` has each operation of the enforcers; `before` may be set to see or fail them."""

    def __init__(self, driver, root, files, bus, clock, view, stack):
        self.driver, self.root, self.view = driver, root, view
        self.files, self._bus, self.clock, self._stack = files, bus, clock, stack
        self.names = Names(root, systemd=driver == "systemd")
        self.log, self.timed, self.warnings = [], [], []
        self.before = lambda operation: None

    @property
    def online(self):
        return CpuSet.parse(self.files.read("/sys/devices/system/cpu/online"))

    def without(self, cpus):
        return str(self.online - CpuSet.parse(cpus))

    def open(self, standalone=True):
        def watch(operation):
            self.log.append(operation)
            self.before(operation)

        enforcer = open_enforcer(
            self.driver,
            self.root,
            standalone=standalone,
            observe=lambda operation, seconds: self.timed.append(operation),
            warn=self.warnings.append,
            files=Tap(self.files, watch),
            bus=Tap(self._bus, watch),
            clock=self.clock,
        )
        return self._stack.enter_context(closing(enforcer))

    def wanted(self, *grants, **limits):
        """Bare pods stand for grants without CPUs."""
        grants = [each if isinstance(each, PodGrant) else grant(each) for each in grants]
        usual = {"cpu_milli": 1500, "memory": 1 << 30, "pids": 1000, "hugepages": {HUGE_PAGE: 0}}
        node = NodeLimits(**{"online": self.online} | usual | limits)
        pool = node.online - CpuSet.union(each.held for each in grants)
        return Wanted(node, pool, {each.pod.uid: each for each in grants})

    @contextmanager
    def changes(self):
        """Yield a list that afterwards holds the operations that changed something."""
        start, found = len(self.log), []
        yield found
        found += [operation for operation in self.log[start:] if operation.changes]

    def start(self, enforcer, wanted, pod, name="main", memory=0):
        """Run a process in a container. Return its pid and its cgroup."""
        pid = self.spawn()
        cgroup = enforcer.attach(wanted, pod.uid, name, pid)
        if memory:
            self.allocate(pid, memory)
        return pid, cgroup

    # What others do to cgroups.

    def write(self, cgroup, name, value):
        controller = "cpu" if name.startswith("cgroup.") else name.partition(".")[0]
        self.files.write(f"{self.view.folder(controller, cgroup)}/{name}", str(value))

    def run(self, pod, identity, runtime="containerd", names=None):
        """Start a container under the name that a runtime gives it. Return its pid and cgroup."""
        if self.driver == "systemd":
            name = f"{'cri-containerd' if runtime == 'containerd' else runtime}-{identity}.scope"
        else:
            name = identity if runtime == "containerd" else f"{runtime}-{identity}"
        pid = self.spawn()
        return pid, self.make(f"{(names or self.names).pod(pod)}/{name}", pid)

    def write_quota(self, cgroup, quota, period=100_000):
        """Set a quota as runc does: on the unit if there is one, rounded up, then in the file."""
        if self.driver == "systemd" and cgroup.endswith((".slice", ".scope")):
            rate = -(-quota * 100 // period) * 10_000
            self.set_property(
                cgroup, CPUQuotaPerSecUSec=("t", rate), CPUQuotaPeriodUSec=("t", period)
            )
        if self.view.version == 2:
            self.write(cgroup, "cpu.max", f"{quota} {period}")
        else:
            self.write(cgroup, "cpu.cfs_period_us", period)
            self.write(cgroup, "cpu.cfs_quota_us", quota)

    def write_weight(self, cgroup, *, v1, v2):
        self.write(cgroup, *(("cpu.shares", v1) if self.view.version == 1 else ("cpu.weight", v2)))

    def write_cpus(self, cgroup, cpus):
        if self.driver == "systemd" and self.view.version == 2 and cgroup.endswith(".scope"):
            mask = CpuSet.parse(cpus).mask.to_bytes(8, "little")
            self.set_property(cgroup, AllowedCPUs=("ay", mask))
        self.write(cgroup, "cpuset.cpus", cpus)

    def set_property(self, cgroup, **properties):
        Manager(self._bus, self.clock).set_properties(cgroup.rpartition("/")[2], properties)

    def make(self, cgroup, pid=None):
        """Make a cgroup and its ancestors as a kubelet or a runtime would, with a process in it."""
        parent, _, name = cgroup.rpartition("/")
        if parent and not self.view.exists(parent):
            self.make(parent)
        if self.driver == "systemd" and name.endswith((".slice", ".scope")):
            properties = {f"{each}Accounting": ("b", True) for each in ("CPU", "Memory", "Tasks")}
            if pid:
                properties |= {"Slice": ("s", parent.rpartition("/")[2]), "PIDs": ("au", [pid])}
                properties["Delegate"] = ("b", True)
            Manager(self._bus, self.clock).start(name, properties)
        elif self.view.version == 2 and not (parent and self.view.pids(parent)):
            offered = set(self.view.text(parent, "cgroup.controllers").split())
            for controller in offered & set(V1_CONTROLLERS):
                self.write(parent, "cgroup.subtree_control", f"+{controller}")
        self._make_folders(cgroup)
        for folder in self._folders(cgroup) if pid else ():
            self.files.write(f"{folder}/cgroup.procs", str(pid))
        return cgroup

    def destroy(self, cgroup):
        """Remove an unoccupied cgroup, and all below it."""
        if self.driver == "systemd":
            Manager(self._bus, self.clock).stop(cgroup.rpartition("/")[2])
        found = list(filter(self.view.is_dir, self._folders(cgroup)))
        for folder in found:
            found += [f"{folder}/{name}" for name in self.files.folders(folder)]
        for folder in filter(self.view.is_dir, reversed(found)):
            self.files.rmdir(folder)

    def _make_folders(self, cgroup):
        for folder in self._folders(cgroup):
            if not self.view.is_dir(folder):
                self.files.mkdir(folder, 0o755)
        for name in ("cpuset.mems", "cpuset.cpus") if self.view.version == 1 else ():
            self.write(cgroup, name, self.view.text(cgroup.rpartition("/")[0], name))

    def _folders(self, cgroup):
        controllers = V1_CONTROLLERS if self.driver == "systemd" else V1_CONTROLLERS[:-1]
        mounted = (each for each in controllers if self.view.is_dir(self.view.folder(each, "")))
        return {self.view.folder(each, cgroup) for each in mounted}


class FakeRig(Rig):
    def __init__(self, version, driver, stack, **machine):
        self.kernel = FakeKernel(version, **machine)
        self.systemd = FakeSystemd(self.kernel)
        kernel = self.kernel
        super().__init__(driver, "/test", kernel, self.systemd, FakeClock(), kernel.view, stack)

    def spawn(self):
        return self.kernel.spawn()

    def allocate(self, pid, size):
        self.kernel.memory[pid] = size

    def fork(self, pid, count):
        for _ in range(count):
            self.kernel.spawn(parent=pid)

    def end(self, pid):
        self.kernel.end(pid)

    def is_alive(self, pid):
        return pid in self.kernel.memory

    def cpus_of(self, pid):
        return str(self.kernel.allowed_cpus(pid))

    def reload(self):
        self.systemd.reload()

    def leftovers(self):
        return [*self.systemd.units, *self.kernel.plain_files]


class RealRig(Rig):
    def __init__(self, driver, stack):
        root = stack.enter_context(own_cgroup_root())
        bus = stack.enter_context(closing(Bus()))
        self._processes = {}
        super().__init__(driver, root, Files(), bus, time, CgroupView(), stack)

    def spawn(self):
        """Start a shell, which runs what `tell` sends and ends when the test does."""
        process = subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes[process.pid] = process
        return process.pid

    def tell(self, pid, command):
        """Have the shell run a command that prints a line, and return that line."""
        print(command, file=self._processes[pid].stdin, flush=True)
        return self._processes[pid].stdout.readline().strip()

    def allocate(self, pid, size):
        program = f"held = b'x' * {size}; print(flush=True); input()"
        self.tell(pid, f'exec {sys.executable} -S -c "{program}"')

    def fork(self, pid, count):
        self.tell(pid, f"for each in $(seq {count}); do sleep 120 & done; echo")

    def end(self, pid):
        self._processes[pid].kill()
        self._processes[pid].wait()

    def is_alive(self, pid):
        process = self._processes[pid]
        if process.poll() is None and _is_exiting(pid):
            wait_until(lambda: process.poll() is not None, f"process {pid} to finish exiting")
        return process.poll() is None

    def cpus_of(self, pid):
        return allowed_cpus(pid)

    def reload(self):
        if self.driver == "systemd":
            run("systemctl", "daemon-reload")

    def leftovers(self):
        """Return this rig's units and unit files, and those of any container."""
        if self.driver != "systemd":
            return []
        patterns = (f"{self.root[1:]}*", "corelet-*.scope*")
        units = run("systemctl", "list-units", "--all", "--no-legend", *patterns).splitlines()
        return units + [
            path for each in patterns for path in Path("/run/systemd").glob(f"*/{each}")
        ]


def _is_exiting(pid):
    flags = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6])
    return bool(flags & 0x4)  # PF_EXITING


@contextmanager
def open_rig(name, **machine):
    kind, *rest = name.split("-")
    with ExitStack() as stack:
        if kind == "fake":
            yield FakeRig(int(rest[0][1:]), rest[1], stack, **machine)
        else:
            yield RealRig(rest[0], stack)


def rig_fixture(names):
    """Return a fixture that runs a test on each of these back ends."""

    @pytest.fixture(params=names)
    def rig(request):
        with open_rig(request.param) as opened:
            yield opened

    return rig
