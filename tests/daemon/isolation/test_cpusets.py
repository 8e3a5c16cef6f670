"""cgroup v2 as plain files, and a systemd that only keeps properties. tests/node has real ones."""

import time
from pathlib import Path

import pytest

from corelet.cgroups.cpusets import Cpusets
from corelet.cgroups.files import Files
from corelet.cpumanager.cpuset import CpuSet
from corelet.daemon.isolation.cpusets import ExclusivePanel, MemoryPanel, PartitionPanel
from corelet.daemon.isolation.dials import Need
from corelet.daemon.isolation.processes import UnitPanel
from corelet.host.cpu_lists import CpuLists
from support.machines import machine, write_sysfs

POD = "/kubepods/pod1"
NEED = Need({POD: CpuSet.parse("2-5")}, CpuSet.parse("0-1,6-7"))


class Node(Files):
    verdict = "isolated"

    def __init__(self, root):
        write_sysfs(root, machine(sockets=2, nodes=2, caches=2, adjacent=True))
        (root / "sys/devices/system/cpu/possible").write_text("0-7")
        self.mount, self.lists, self.properties = root / "cgroup", CpuLists(root), {}
        cpus = {"": "", "/system.slice": "", "/kubepods": "0-7", POD: "0-7"}
        for cgroup, own in {**cpus, f"{POD}/near": "2-3", f"{POD}/far": "4-5"}.items():
            self.path(cgroup, "").parent.mkdir()
            files = {"cpus": own, "mems": "", "cpus.exclusive": "", "cpus.partition": "member"}
            for name, text in {**files, "mems.effective": "0-1", "cpus.effective": "2-5"}.items():
                self.path(cgroup, name).write_text(text)
        (self.mount / "cgroup.controllers").write_text("cpu cpuset")
        self.cpusets = Cpusets(self, time, self)

    def path(self, cgroup, name):
        return Path(f"{self.mount}{cgroup}/cpuset.{name}")

    def __getitem__(self, key):
        return self.path(*key).read_text()

    def read(self, path):
        if path == "/proc/self/mountinfo":
            return f"1 1 0:1 / {self.mount} rw - cgroup2 cgroup2 rw"
        return super().read(path)

    def write(self, path, text):
        Path(path).read_text()
        Path(path).write_text(self.verdict if text == "isolated" else text.strip())

    def call(self, call, timeout):
        if call.member == "SetUnitProperties":
            ((name, (_, mask)),) = call.body[2]
            self.properties[name] = mask
        return [("ay", self.properties.get(call.body[1], b""))] if call.member == "Get" else []


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize(("original", "narrowed"), [(b"", "0-1,6-7"), (b"\x07", "0-1")])
def test_a_unit_loses_the_cpus_and_gets_its_own_setting_back(node, new_tuner, original, narrowed):
    node.properties["AllowedCPUs"] = original
    panel = UnitPanel(node.cpusets, node.lists, ["/system.slice"])
    assert not new_tuner().tune(panel, NEED).failures
    assert node.properties["AllowedCPUs"] == CpuSet.parse(narrowed).mask.to_bytes(1, "little")
    assert node["/system.slice", "cpus"] == narrowed
    assert not new_tuner().tune(panel, Need()).failures
    assert node.properties["AllowedCPUs"] == original
    assert node["/system.slice", "cpus"] == ("0-2" if original else "")


def test_each_container_gets_the_memory_of_its_own_node(node, new_tuner):
    def mems():
        return [node[POD + child, "mems"] for child in ("", "/near", "/far")]

    panel = MemoryPanel(node.cpusets, node.lists)
    new_tuner().tune(panel, NEED)
    assert mems() == ["", "0", "1"]
    new_tuner().tune(panel, Need())
    assert mems() == ["", "", ""]

    node.path("", "mems.effective").write_text("0")
    (failure,) = new_tuner().tune(panel, NEED).failures
    assert failure.message == "CPUs 4-5 are on NUMA node 1, which has no memory"


def test_a_partition_counts_only_if_the_kernel_says_so(node, new_tuner):
    exclusive, partitions = ExclusivePanel(node.cpusets), PartitionPanel(node.cpusets)
    tuner = new_tuner()
    tuner.tune(exclusive, NEED)
    assert [node[each, "cpus.exclusive"] for each in ("/kubepods", POD)] == ["2-5", "2-5"]
    node.verdict = "isolated invalid (Cpu list in cpuset.cpus not exclusive)"
    (failure,) = tuner.tune(partitions, NEED).failures
    assert (node.verdict in failure.message, node[POD, "cpus.partition"]) == (True, "member")

    invalid, node.verdict = node.verdict, "isolated"
    for _ in range(2):  # The second time, the kernel has made it invalid meanwhile.
        assert not tuner.tune(partitions, NEED).failures
        assert node[POD, "cpus.partition"] == "isolated"
        node.path(POD, "cpus.partition").write_text(invalid)
    for panel in (partitions, exclusive):
        assert not new_tuner().tune(panel, Need()).failures
    assert (node[POD, "cpus.partition"], node["/kubepods", "cpus.exclusive"]) == ("member", "")


def test_a_kernel_before_6_7_is_named(node, new_tuner):
    node.path(POD, "cpus.exclusive").unlink()
    (failure,) = new_tuner().tune(ExclusivePanel(node.cpusets), NEED).failures
    assert "Linux 6.7" in failure.message
