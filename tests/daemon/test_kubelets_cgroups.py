"""The real daemon on real cgroups, where the test writes what a kubelet and a runtime would."""

import json
import signal

import pytest

from corelet.cgroups.drivers.names import Names
from corelet.proto.client import CoreletError
from corelet.proto.v1 import resource_manager_pb2 as api
from support.builders.pods import app, manifest, pod
from support.daemon import corelet, daemon_in_folder
from support.fakes.node import kubelet_mode
from support.rigs import open_rig
from support.waiting import wait_until


def resources(request, limit=0, period=100_000):
    """Return what a kubelet tells a runtime, from millicores."""
    quota = limit * period // 1000
    shares = max(2, request * 1024 // 1000)
    return api.Resources(cpu_shares=shares, cpu_quota=quota, cpu_period=period if quota else 0)


class KubeletPod:
    def __init__(self, node, uid, total, spec=None, tier="", names=None, **fields):
        self.rig, self.client, self.uid = node.rig, node.daemon.client, uid
        self.path = self.rig.make(f"{(names or self.rig.names).kubepods}{tier}/pod{uid}")
        self.write(self.path, total)
        self.sandbox = api.Sandbox(
            id=f"s-{uid}",
            pod_uid=uid,
            namespace="default",
            name=uid,
            cgroup_parent=self.path,
            resources=total,
            pod_json=json.dumps(manifest(uid, *spec, uid=uid, **fields)) if spec else "",
        )
        assert self.client.start_sandbox(self.sandbox).admitted

    def write(self, path, given):
        if given.cpu_quota > 0:
            self.rig.write_quota(path, given.cpu_quota, given.cpu_period)

    def start(self, name, given, written=None):
        container = self.container(name, given)
        reply = self.client.create_container(container)
        path = self.rig.make(f"{self.path}/{container.id}", self.rig.spawn())
        if not reply.assignment.exclusive:
            self.write(path, written or given)
        self.client.start_container(container)

    def exit(self, name):
        for pid in self.rig.view.pids(path := f"{self.path}/{self.uid}-{name}"):
            self.rig.end(pid)
        self.rig.destroy(path)
        self.client.stop_container(self.container(name, None))

    def update(self, name, given, written=None):
        container = self.container(name, given)
        assert self.client.update_container(container).admitted
        self.write(f"{self.path}/{container.id}", written or given)
        self.client.start_container(container)

    def check(self, name="main"):
        """Have the daemon make a pass over this pod, and wait for it."""
        self.client.start_container(self.container(name, None))

    def quotas(self, *names):
        paths = (self.path, *(f"{self.path}/{self.uid}-{name}" for name in names))
        return [self.rig.view.quota(path).removesuffix(" 100000") for path in paths]

    def container(self, name, given):
        return api.Container(
            id=f"{self.uid}-{name}",
            pod_uid=self.uid,
            name=name,
            sandbox_id=self.sandbox.id,
            resources=given,
        )


class Node:
    def __init__(self, rig, daemon):
        self.rig, self.daemon = rig, daemon

    def pod(self, *arguments, **options):
        return KubeletPod(self, *arguments, **options)


def running_node():
    with (
        open_rig("real-cgroupfs") as rig,
        daemon_in_folder(topology=None, driver="cgroupfs", root=rig.root) as daemon,
    ):
        for tier in rig.names.tiers.values():
            rig.make(tier)
        # No periodic pass comes in time to stand in for what a test looks for.
        daemon.configure(kubelet_mode(daemon) | {"cpuManagerReconcilePeriod": "1h"})
        yield Node(rig, daemon.start())


node = pytest.fixture(running_node, scope="module", name="node")
own_node = pytest.fixture(running_node, name="own_node")


def test_a_limit_that_comes_from_the_pod_is_not_cut_to_the_request(node):
    running = node.pod("podlevel", resources(2000, 2000))
    running.start("main", resources(100, 2000))
    assert running.quotas("main") == ["200000", "200000"]


def test_the_first_step_of_a_resize_stays(node):
    running = node.pod("resizing", given := resources(300, 300), [app("300m")])
    running.start("main", given)
    node.rig.write_quota(running.path, 60_000)
    running.check()
    assert running.quotas("main") == ["60000", "30000"]


def test_a_resize_while_the_daemon_is_away_stays(node):
    running = node.pod("away", given := resources(300, 300), [app("300m")])
    running.start("main", given)
    node.daemon.stop(signal.SIGKILL)
    for path in (running.path, f"{running.path}/away-main"):
        node.rig.write_quota(path, 60_000)
    node.daemon.start()
    running.check()
    assert running.quotas("main") == ["60000", "60000"]


def test_a_resize_of_a_pod_level_limit_stays(node):
    spec = [app(None, memory=None, requests={"cpu": "100m"})]
    running = node.pod(
        "burstable", resources(100, 1000), spec, tier="/burstable", limits={"cpu": 1}
    )
    running.start("main", resources(100, 1000))
    node.rig.write_quota(running.path, 150_000)
    running.update("main", resources(100, 1500))
    assert running.quotas("main") == ["150000", "150000"]


@pytest.mark.parametrize("spec", [None, [app("417m")]], ids=["inferred", "planned"])
def test_where_the_kubelet_set_no_quota_there_is_none(node, spec):
    running = node.pod(f"none{bool(spec):d}", resources(417), spec)
    running.start("main", resources(417))
    assert running.quotas("main") == ["max", "max"]


def test_a_deferred_resize_in_the_spec_changes_no_quota(node):
    running = node.pod("deferred", resources(600, 600), [app("300m", "a"), app("100m", "b")])
    running.start("a", resources(300, 300))
    assert running.quotas("a") == ["60000", "30000"]


def test_a_resize_below_the_init_containers_peak_leaves_the_pods_quota(node):
    running = node.pod("peak", resources(900, 900))
    running.start("init", resources(900, 900))
    running.exit("init")
    running.start("main", resources(300, 300))
    running.update("main", resources(600, 600))
    assert running.quotas("main") == ["90000", "60000"]


@pytest.mark.parametrize(("tier", "request_"), [("", 500), ("/burstable", 100)])
def test_an_ephemeral_container_gets_no_quota_and_takes_none_away(node, tier, request_):
    running = node.pod(f"debugged{request_}", given := resources(request_, 500), tier=tier)
    running.start("main", given)
    running.start("debugger", resources(0))
    assert running.quotas("main", "debugger") == ["50000", "50000", "max"]


def test_the_kubelets_period_stays(node):
    running = node.pod("period", given := resources(400, 400, 50_000), [app("400m")])
    running.start("main", given)
    assert running.quotas("main") == ["20000 50000"] * 2


@pytest.mark.parametrize("spec", [None, [app("417m")]], ids=["inferred", "planned"])
def test_a_rounding_is_undone_and_never_refused(node, spec):
    running = node.pod(f"rounded{bool(spec):d}", given := resources(417, 417), spec)
    node.rig.write_quota(running.path, 42_000)
    running.start("main", given, written=resources(420, 420))
    assert running.quotas("main") == ["41700", "41700"]
    running.update("main", given, written=resources(420, 420))  # Now under an exact pod.
    assert running.quotas("main") == ["41700", "41700"]


def test_a_new_pod_cgroup_is_confined_as_soon_as_it_appears(own_node):
    rig = own_node.rig
    own_node.pod("pinned", given := resources(1000, 1000)).start("main", given)
    pool = own_node.daemon.client.status().default_cpu_set
    assert pool != str(rig.online)
    path = rig.make(rig.names.pod(pod("unheard-of", "500m")))
    wait_until(lambda: rig.view.cpus(path) == pool, "the pod to be confined")


def test_a_kubelet_under_another_root_is_followed_and_reset_hands_all_back(own_node):
    rig, daemon = own_node.rig, own_node.daemon
    other = Names(f"{rig.root}/other", systemd=False)
    tiers = [*map(rig.make, other.tiers.values()), *rig.names.tiers.values()]
    with pytest.raises(CoreletError, match="there is no cgroup"):
        daemon.client.start_sandbox(
            api.Sandbox(
                id="s",
                pod_uid="lost",
                cgroup_parent=f"{rig.root}/nowhere/kubepods/podlost",
                pod_json=json.dumps(manifest("lost", 1, uid="lost")),
            )
        )
    running = own_node.pod("pinned", given := resources(1000, 1000), [app(1)], names=other)
    running.start("main", given)
    own = daemon.cpus()["pinned"]["main"]
    assert rig.view.cpus(f"{running.path}/pinned-main") == own
    assert set(map(rig.view.cpus, tiers)) == {rig.without(own)}
    assert running.quotas("main") == ["max", "max"]

    daemon.stop()
    assert corelet("reset", "--state-dir", daemon.state_dir, "--remove-pods").returncode == 2
    assert corelet("reset", "--state-dir", daemon.state_dir).returncode == 0
    assert set(map(rig.view.cpus, [*tiers, running.path])) == {str(rig.online)}
    assert running.quotas("main") == ["100000", "100000"]
    assert corelet("reset", "--state-dir", daemon.state_dir).stdout == "Nothing to put back.\n"


def test_no_quota_is_put_back_on_the_word_of_a_stale_listing(own_node):
    """After a restart CRI-O lists what a container was created with: here, one pinned CPU."""
    rig, running = own_node.rig, own_node.pod("stale", resources(1500, 1500))
    running.start("main", resources(1500, 1500))
    rig.write_weight(f"{running.path}/stale-main", v1=427, v2=17)
    created = api.Resources(cpu_shares=1024, cpu_quota=-1, cpuset="1")
    reply = running.client.synchronize([running.sandbox], [running.container("main", created)])
    assert reply.assignments["stale-main"].overrides.cpu_quota == 0


def test_a_stale_listing_of_a_container_that_has_exited_since_frees_no_cpu(own_node):
    running = own_node.pod("late", created := resources(417, 417), [app("417m")])
    running.start("main", created)
    running.update("main", resources(1000, 1000))
    pinned = own_node.daemon.cpus()
    running.exit("main")
    listed = api.Resources(cpu_shares=created.cpu_shares, cpuset=pinned["late"]["main"])
    running.client.synchronize([running.sandbox], [running.container("main", listed)])
    assert own_node.daemon.cpus() == pinned
