"""Beside a kubelet, what runs outranks specs, late calls and whatever the ledger remembers."""

import json
import shutil
from itertools import count

import pytest

from corelet.cpumanager.cpuset import CpuSet
from corelet.proto.v1 import resource_manager_pb2 as api
from corelet.state.codec import decode
from support.builders.pods import app, init, manifest, sidecar
from support.daemon import daemon_in_folder

CONFIG = {"reservedSystemCPUs": "0", "corelet": {"mode": "kubelet"}}
POOL = "0,2-4,6-7"

serial = count()


def resources(cpus, **more):
    milli = round(cpus * 1000)
    amounts = {"cpu_shares": milli * 1024 // 1000, "cpu_quota": milli * 100, "cpu_period": 100000}
    return api.Resources(**amounts | more)


class Pod:
    """One Guaranteed pod, as its runtime would report it."""

    def __init__(self, daemon, name, total, *spec):
        self.daemon, self.name, self.total, self.spec = daemon, name, total, spec
        self.sandbox_id = ""
        self.containers = {}

    @property
    def client(self):
        return self.daemon.client

    def sandbox(self, **changes):
        spec = json.dumps(manifest(self.name, *self.spec, uid=self.name)) if self.spec else ""
        fields = {"id": self.sandbox_id, "pod_json": spec, "resources": resources(self.total)}
        return api.Sandbox(
            pod_uid=self.name,
            namespace="default",
            name=self.name,
            cgroup_parent=f"/kubepods/pod{self.name}",
            **fields | changes,
        )

    def run(self):
        self.sandbox_id, self.containers = f"s{next(serial)}", {}
        reply = self.client.start_sandbox(self.sandbox())
        assert reply.admitted, reply.message
        return self

    def stop(self, **options):
        self.client.stop_sandbox(self.name, self.sandbox_id, **options)

    def container(self, name, cpus, **more):
        return api.Container(
            id=f"c{next(serial)}",
            pod_uid=self.name,
            name=name,
            sandbox_id=self.sandbox_id,
            resources=resources(cpus, **more) if cpus else None,
        )

    def create(self, name, cpus, **more):
        """Return the cpuset that the container runs on."""
        container = self.container(name, cpus, **more)
        reply = self.client.create_container(container, sandbox=self.sandbox())
        assert reply.admitted, reply.message
        container.resources.MergeFrom(reply.assignment.overrides)
        self.containers[name] = container
        return reply.assignment.cpuset

    def update(self, name, cpus):
        held = self.containers[name]
        asked = api.Container(id=held.id, pod_uid=self.name, name=name, resources=resources(cpus))
        asked.resources.cpuset = held.resources.cpuset
        reply = self.client.update_container(asked)
        if reply.admitted:
            held.resources.CopyFrom(asked.resources)
            held.resources.MergeFrom(reply.assignment.overrides)
        return reply

    def exit(self, name):
        self.containers[name].exited = True
        self.client.stop_container(self.containers[name])

    @property
    def cpus(self):
        return self.daemon.cpus().get(self.name)

    @property
    def held(self):
        return len(CpuSet.union(map(CpuSet.parse, self.cpus.values())))


def started(daemon, name, cpus):
    pod = Pod(daemon, name, cpus).run()
    pod.create("main", cpus)
    return pod


def listing(*pods):
    containers = [each for pod in pods for each in pod.containers.values()]
    return pods[0].client.synchronize([pod.sandbox() for pod in pods], containers).assignments


def conflicts(daemon):
    return [(each.name, each.kind) for each in daemon.client.status().conflicts]


@pytest.fixture
def lender(daemon):
    """Container b runs on the CPUs of a, which has exited."""
    pod = Pod(daemon, "p", 4).run()
    pod.create("a", 2)
    pod.exit("a")
    assert pod.create("b", 2) == "1,5"
    return pod


@pytest.mark.parametrize("spec", [(), (app(2, "a"), app(2, "b"))], ids=["inferred", "spec"])
def test_a_container_whose_cpus_were_lent_restarts_on_the_pool(daemon, lender, spec):
    other = started(daemon, "other", 5)
    lender.spec = spec
    listing(lender, other)
    assert (lender.create("a", 2), lender.cpus) == ("0", {"b": "1,5"})
    assert conflicts(daemon) == [("p", "Unpinned")]
    other.stop()
    assert (lender.cpus, conflicts(daemon)) == ({"a": "2,6", "b": "1,5"}, [])


def test_a_late_spec_moves_the_container_that_has_exited(lender):
    lender.spec = app(2, "a"), app(2, "b")
    listing(lender)
    assert lender.cpus == {"a": "2,6", "b": "1,5"}


def test_a_running_init_container_stays_when_its_spec_arrives(daemon):
    pod = Pod(daemon, "p", 3).run()
    where = pod.create("init", 3)
    pod.spec = init(3), 2
    listing(pod)
    assert (pod.cpus["init"], pod.held) == (where, 3)


def test_the_listed_cpusets_outrank_an_old_state_file():
    with daemon_in_folder(config=CONFIG) as daemon:
        x = started(daemon.start(), "x", 2)
        shutil.copy(daemon.state_file, copy := daemon.state_file.with_name("copy"))
        x.stop()
        y = started(daemon, "y", 2)
        assert x.run().create("main", 2) == "2,6"
        daemon.stop()
        copy.replace(daemon.state_file)
        daemon.start()
        listing(x, y)
        assert daemon.cpus() == {"x": {"main": "2,6"}, "y": {"main": "1,5"}}


@pytest.mark.parametrize("call", ["run", "create", "update", "list"])
@pytest.mark.parametrize("removed", [False, True])
def test_a_late_call_for_an_old_sandbox_changes_nothing(daemon, call, removed):
    pod = started(daemon, "p", 2)
    old, container = pod.sandbox(), pod.containers["main"]
    pod.stop()
    pod.run().create("main", 2)
    container.resources.CopyFrom(resources(6))
    client = daemon.client
    match call:
        case "run":
            assert client.start_sandbox(old).reason == "Superseded"
        case "create":
            assert client.create_container(container, sandbox=old).reason == "Superseded"
        case "update":
            client.update_container(container)
        case "list":
            client.synchronize([old], [container])
    client.stop_sandbox("p", old.id, removed=removed)
    assert daemon.cpus() == {"p": {"main": "1,5"}}


def test_a_repeated_run_without_an_id_forgets_no_container(daemon):
    pod = Pod(daemon, "p", 4).run()
    pod.create("a", 2)
    for each in (pod.sandbox(id=""), pod.sandbox()):
        daemon.client.start_sandbox(each)
    assert (pod.create("b", 2), pod.cpus["a"]) == ("2,6", "1,5")


def test_a_repeated_create_undoes_no_resize(daemon):
    pod = started(daemon, "p", 2)
    first = pod.containers["main"]
    pod.exit("main")
    assert daemon.client.create_container(first).reason == "Superseded"
    pod.create("main", 2)
    second = pod.container("main", 2)
    second.id = pod.containers["main"].id
    pod.update("main", 4)
    assert daemon.client.create_container(first).reason == "Superseded"
    assert daemon.client.create_container(second).assignment.cpuset == "1-2,5-6"
    pod.update("main", 3)
    assert pod.held == 3


@pytest.mark.parametrize("removed", [False, True])
def test_a_late_create_brings_no_pod_back(daemon, removed):
    pod = started(daemon, "p", 2)
    pod.stop(removed=removed)
    reply = daemon.client.create_container(pod.containers["main"], sandbox=pod.sandbox())
    assert (reply.reason, daemon.cpus()) == ("Superseded", {})


def test_a_spec_with_a_deferred_resize_moves_nothing(daemon):
    pod = started(daemon, "p", 2)
    pod.spec = (20,)
    assert (pod.create("debugger", 0), pod.cpus) == (POOL, {"main": "1,5"})
    assert conflicts(daemon) == []


def test_a_spec_does_not_shrink_a_running_container(daemon):
    pod = Pod(daemon, "p", 3).run()
    pod.create("a", 2)
    pod.spec = app(1, "a"), app(1, "b")
    assert (pod.create("b", 1), pod.cpus["a"]) == ("4", "1,5")


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_spec_does_not_grow_an_exited_container(daemon, is_listed):
    pod = Pod(daemon, "p", 3).run()
    pod.create("a", 2)
    pod.create("b", 1)
    pod.exit("b")
    if not is_listed:
        del pod.containers["b"]
    pod.spec = app(2, "a"), app(20, "b")
    listing(pod)
    assert pod.cpus == {"a": "1,5", "b": "4"}


@pytest.mark.parametrize("asked", [6, 20])
def test_a_plan_is_cut_to_the_sandboxs_total(daemon, asked):
    assert Pod(daemon, "p", 2, asked).run().cpus == {"main": "1,5"}


def test_a_container_that_the_spec_lacks_takes_the_place_of_the_plan(daemon):
    pod = Pod(daemon, "p", 2, app(2, "old")).run()
    pod.create("new", 2)
    listing(pod)
    assert (pod.cpus, conflicts(daemon)) == ({"new": "1,5"}, [])


def test_a_container_that_was_adopted_unpinned_restarts():
    config = CONFIG | {"corelet": {"mode": "kubelet"}}
    config["corelet"]["cpuManagerPolicyOptions"] = {"full-pcpus-only": "true"}
    with daemon_in_folder(config=config) as daemon:
        for pod in (Pod(daemon.start(), "p", 3), Pod(daemon, "p", 3, 3)):
            pod.sandbox_id = "s"
            pod.containers["main"] = pod.container("main", 3)
            listing(pod)
            pod.exit("main")
            assert (pod.create("main", 3), conflicts(daemon)) == ("0-7", [("p", "Unpinned")])
        # A plan that the kubelet is not running refuses nothing.
        assert Pod(daemon, "q", 2, 1).run().create("main", 2) == "1,5"
        # Nor are its CPUs kept by a container that never had them.
        planned = Pod(daemon, "r", 2, 2).run()
        main = planned.container("main", 1)
        reply = daemon.client.create_container(main, exited=["main"])
        assert (reply.admitted, reply.assignment.exclusive) == (True, False)


@pytest.mark.parametrize("spec", [(), (2,)], ids=["inferred", "spec"])
@pytest.mark.parametrize("new_sandbox", [False, True])
def test_after_a_refused_resize_a_container_restarts_on_its_cpus(daemon, spec, new_sandbox):
    pod = Pod(daemon, "p", 2, *spec).run()
    pod.create("main", 2)
    other = started(daemon, "other", 5)
    assert not pod.update("main", 3).admitted
    pod.exit("main")
    if new_sandbox:
        pod.stop()
        pod.total, pod.spec = 3, spec and (3,)
        pod.run()
    assert (pod.create("main", 3), conflicts(daemon)) == ("1,5", [("p", "Short")])
    other.stop()
    assert (pod.held, conflicts(daemon)) == (3, [])


def test_a_resize_does_not_lower_what_the_next_sandbox_may_have(daemon):
    pod = Pod(daemon, "p", 4).run()
    pod.create("init", 4)
    pod.exit("init")
    pod.create("main", 2)
    pod.update("main", 1)
    pod.stop()
    assert pod.run().create("init", 4) == "1-2,5-6"


def test_a_new_sandbox_brings_its_own_total(daemon):
    pod = Pod(daemon, "p", 2).run()
    pod.create("a", 1)
    pod.stop()
    pod.total = 4
    pod.run().create("a", 1)
    pod.create("b", 3)
    assert (pod.held, conflicts(daemon)) == (4, [])


def test_containers_that_are_each_given_the_pods_amount_all_start(daemon):
    pod = Pod(daemon, "p", 2).run()
    assert (pod.create("a", 2), pod.create("b", 2)) == ("1,5", POOL)
    listing(pod)
    assert pod.cpus == {"a": "1,5"}


def test_no_quota_is_made_up(daemon):
    pod = Pod(daemon, "p", 2, 2).run()
    pod.create("main", 2, cpu_quota=0)
    update = pod.container("main", 1.5, cpu_quota=0)
    update.id = pod.containers["main"].id
    given = daemon.client.update_container(update).assignment
    assert (given.cpu_quota, given.overrides.cpu_quota) == (-1, 0)


def test_the_kubelets_period_is_kept(daemon):
    pod = Pod(daemon, "p", 0.4, "400m").run()
    container = pod.container("main", 0.4, cpu_quota=20000, cpu_period=50000)
    given = daemon.client.create_container(container).assignment
    assert (given.cpu_quota, given.cpu_period, given.overrides) == (20000, 50000, api.Resources())


def test_a_listing_of_the_first_amounts_undoes_no_resize(daemon):
    pod = started(daemon, "p", 2)
    as_created = api.Resources()
    as_created.CopyFrom(pod.containers["main"].resources)
    pod.update("main", 4)
    pod.containers["main"].resources.CopyFrom(as_created)
    [given] = listing(pod).values()
    assert (pod.held, given.overrides.cpuset) == (4, "1-2,5-6")


def test_a_resize_that_went_unheard_is_followed(daemon):
    pod = started(daemon, "p", 2)
    pod.update("main", 4)
    pod.containers["main"].resources.MergeFrom(resources(2))
    listing(pod)
    assert pod.cpus == {"main": "1,5"}


def test_a_sandbox_without_a_sign_of_life_counts_only_if_it_was_live(daemon):
    between_restarts, stopped = started(daemon, "p", 2), started(daemon, "q", 2)
    stopped.stop()
    pods = between_restarts, stopped, Pod(daemon, "r", 2, 2)
    daemon.client.synchronize([pod.sandbox(unconfirmed=True) for pod in pods], [])
    assert daemon.cpus() == {"p": {"main": "1,5"}}


def test_the_runtimes_own_cpuset_is_kept_less_granted_cpus(daemon):
    pod = Pod(daemon, "p", 0.5).run()
    assert pod.create("main", 0.5, cpuset="0-1") == "0-1"
    other = started(daemon, "other", 2)
    assert listing(pod, other)[pod.containers["main"].id].cpuset == "0"


@pytest.mark.parametrize(("lifted", "quota"), [(0, 200_000), (-1, 0)], ids=["unknown", "none"])
def test_a_container_that_restarted_unheard_of_has_the_kubelets_last_quota(daemon, lifted, quota):
    pod = started(daemon, "p", 2)
    pod.containers["main"] = pod.container("main", 2, cpu_quota=-1, cpuset="1,5")
    pod.containers["main"].lifted_cpu_quota = lifted
    listing(pod)
    [entry] = decode(daemon.state_file.read_bytes()).entries
    main = entry.instances["main"]
    assert (main.id, main.quota) == (pod.containers["main"].id, quota)


@pytest.mark.parametrize(("name", "cpus"), [("sidecar", 0.5), ("debugger", 0)])
def test_an_init_container_still_runs_when_one_is_created_beside_it(daemon, name, cpus):
    pod = Pod(daemon, "p", 3.5, sidecar("500m"), init(3), app(1)).run()
    pod.create("sidecar", 0.5)
    pod.create("init", 3)
    pod.create(name, cpus)
    daemon.restart()  # It saves what it had deferred.
    [entry] = decode(daemon.state_file.read_bytes()).entries
    assert "init" in entry.running
