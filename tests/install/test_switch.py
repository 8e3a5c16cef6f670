"""`corelet node` on made-up nodes with fake services. tests/node runs it on a real one."""

import errno
import itertools
import os
import shutil
import sys
from functools import partial

import pytest

from corelet.cli.commands import node as command
from corelet.config.config import load_config
from corelet.install import plans
from corelet.install.node import Node, UnfitError
from corelet.install.steps import ExportState
from corelet.install.switch import switch
from corelet.install.system import RuntimeStatus, StepError
from corelet.install.undo_log import SwitchError, sole_switch
from support.builders.distributions import DISTRIBUTIONS, HEADER
from support.cli import invoke
from support.fakes.services import KUBELET_STATE, OWN_STATE, PINNED, UNITS, CutOff, Services

PROGRAM = "/opt/corelet/bin/corelet"
CONFIG = "/etc/corelet/config.yaml"
KUBEADMS = "/var/lib/kubelet/config.yaml"
OPTIONS = {"cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}
STATIC = HEADER | {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}
OURS = {"corelet.service", "corelet-nri.service"}
RANCHER = "kubelet-arg: [cpu-manager-policy=static, reserved-cpus=0]"
STATIC_FILES = {
    "kubeadm": {KUBEADMS: STATIC | OPTIONS},
    "kubeadm, by flags": {
        "/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--cpu-manager-policy=static --reserved-cpus=0"
    },
    "kubeadm, with drop-ins": {
        "/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--config-dir=/etc/k.d",
        "/etc/k.d/99-cpu.conf": STATIC,
    },
    "k3s": {"/etc/rancher/k3s/config.yaml": RANCHER},
    "k3s, by a drop-in": {"/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/50.conf": STATIC},
    "RKE2": {"/etc/rancher/rke2/config.yaml": RANCHER},
}


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def made(root, name="kubeadm", files=(), policy="none"):
    services = Services(root, DISTRIBUTIONS[name.partition(",")[0]])
    for path, content in dict(files).items():
        services.tree.write(path, content)
    return services.boot(policy)


def static(root, name="kubeadm"):
    return made(root, name, STATIC_FILES[name], "static")


def enable(services, **wanted):
    wanted = plans.Wanted(**{"program": PROGRAM, **wanted})
    return switch(services.node, "enable", partial(plans.enable, wanted=wanted))


def disable(services):
    return switch(services.node, "disable", plans.disable)


def assert_enabled(services):
    assert (services.policy, services.active) == ("none", {*OURS, services.distribution.unit})
    assert services.state(OWN_STATE)["entries"] == PINNED


def assert_as_before(services, files):
    assert (services.policy, services.active) == ("static", {services.distribution.unit})
    assert services.state(KUBELET_STATE)["entries"] == PINNED
    assert services.files() | {KUBELET_STATE: ""} == files | {KUBELET_STATE: ""}


@pytest.mark.parametrize("name", STATIC_FILES)
def test_from_static_and_back_with_one_restart_each_and_no_file_edited(tmp_path, name):
    services = static(tmp_path, name)
    before, unit = services.files(), services.distribution.unit
    assert enable(services) == []
    assert_enabled(services)
    changed = [path for path, text in before.items() if services.files()[path] != text]
    assert changed == [KUBELET_STATE]
    assert load_config([services.node.locate(CONFIG)]).policy.full_pcpus_only == (name == "kubeadm")

    enable(services)
    assert services.said[-1] == "nothing to change"
    disable(services)
    assert_as_before(services, before)
    assert (services.restarts.count(unit), services.resets) == (2, 1)


def cut_off(services, monkeypatch, action, operations):
    """Kill it before its nth change to the node. Return False if it finished first."""
    count = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(count) == operations:
                raise CutOff
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Node, "write", counted(Node.write))
        for name in ("restart", "reload", "reset"):
            patch.setattr(services, name, counted(getattr(services, name)))
        try:
            action(services)
        except CutOff:
            return True
    return False


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("kubeadm", enable, enable),
        ("kubeadm", disable, enable),
        ("kubeadm, by flags", disable, disable),
        ("k3s", enable, disable),
    ],
)
def test_cut_off_anywhere_the_kubelet_can_restart_and_a_second_run_settles_it(
    tmp_path, monkeypatch, name, first, second
):
    services = static(tmp_path, name)
    before = services.files()
    for operations in itertools.count():
        if first is disable and services.policy == "static":
            enable(services)
        elif first is enable and services.policy == "none":
            disable(services)
        if not cut_off(services, monkeypatch, first, operations):
            break
        assert services.policy, operations
        if operations % 2:  # As at a reboot.
            services.reload()
        services.restart(services.distribution.unit)
        assert services.policy, operations
        second(services)
        assert_enabled(services) if second is enable else assert_as_before(services, before)
    assert operations > 15


@pytest.mark.parametrize("unit", ["kubelet.service", *sorted(OURS)])
def test_a_step_that_fails_is_named_and_all_is_undone(tmp_path, unit):
    services = static(tmp_path)
    before = services.files()
    services.broken = lambda each: each == unit and services.policy == "none"
    with pytest.raises(SwitchError, match=rf"(?s)step \d/7 .*the log of {unit}.*was undone"):
        enable(services)
    assert_as_before(services, before)
    assert services.node.read(CONFIG) is None


def test_what_the_kubelet_needs_stays_until_it_has_been_restarted(tmp_path, monkeypatch):
    services = static(tmp_path)
    before, restart = services.files(), services.restart

    def answers_only_once(unit):
        if services.restarts:
            raise StepError("systemd did not answer")
        restart(unit)

    with monkeypatch.context() as patch:
        patch.setattr(services, "restart", answers_only_once)
        with pytest.raises(SwitchError, match="Mend that"):
            enable(services)
    services.restart("kubelet.service")
    assert services.state(KUBELET_STATE)["entries"] == PINNED
    disable(services)
    assert_as_before(services, before)


def test_a_disk_that_fills_after_the_import_leaves_the_kubelet_its_state(tmp_path, monkeypatch):
    services = static(tmp_path)
    before, write = services.files(), Node.write

    def until_full(node, path, text, **options):
        if text and services.restarts[1:]:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(node, path, text, **options)

    monkeypatch.setattr(Node, "write", until_full)
    with pytest.raises(SwitchError, match="No space left on device\nEvery step was undone"):
        enable(services)
    assert_as_before(services, before)


def test_a_static_kubelet_starts_though_its_state_was_lost_on_the_way(tmp_path, monkeypatch):
    services = static(tmp_path)
    enable(services)
    monkeypatch.setattr(ExportState, "do", lambda *_: None)
    disable(services)
    assert services.policy == "static"


def test_a_file_that_was_edited_after_a_cut_off_run_is_kept(tmp_path, monkeypatch):
    services = static(tmp_path)
    cut_off(services, monkeypatch, enable, 6)
    services.tree.write(CONFIG, "corelet: {mode: kubelet}  # Mine.")
    disable(services)
    assert "Mine" in services.node.read(CONFIG)


def test_a_stock_kubelet_gets_a_reservation_that_outlives_kubeadm_upgrade(tmp_path):
    services = made(tmp_path, files={KUBEADMS: HEADER})
    enable(services)
    services.tree.write(KUBEADMS, HEADER | {"maxPods": 50})
    services.tree.write("/var/lib/kubelet/kubeadm-flags.env", 'KUBELET_KUBEADM_ARGS="--v=3"')
    services.reload()
    services.restart("kubelet.service")
    assert services.settings["systemReserved"]["cpu"].text() == "1000m"
    assert "--v=3" in (tmp_path / "proc/700/cmdline").read_text()

    shutil.rmtree(tmp_path / "etc/kubernetes")  # As people do after `kubeadm reset`.
    services.restart("kubelet.service")
    assert services.policy == "none"


def test_no_reservation_is_added_that_would_stop_pods(tmp_path):
    weight = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/cpu.weight"
    services = made(tmp_path, files={KUBEADMS: HEADER, weight: "293"})  # 7500m.
    [note] = enable(services)
    assert "it would stop pods, which request up to 75" in note
    assert "kubelet.service" not in services.restarts


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_kubelet_that_suits_is_left_alone_and_the_units_fit_it(tmp_path, name):
    services = made(tmp_path, name)
    before = services.files()
    enable(services, program="")
    assert (services.said, services.files()) == (["nothing to change"], before)
    enable(services)
    assert set(services.restarts) == OURS
    drop_in = services.node.read(f"{UNITS}/corelet-nri.service.d/node.conf")
    assert f"KUBECONFIG={services.distribution.kubeconfig}\n" in drop_in
    assert (f"Before={services.distribution.unit}" in drop_in) == (name in ("k3s", "RKE2"))
    assert ("ProtectHome=read-only" in drop_in) == (name == "GKE")
    disable(services)
    assert services.files() == before


@pytest.mark.parametrize(
    ("name", "file", "where"),
    [
        ("EKS", "/etc/kubernetes/kubelet/config.json", "NodeConfig"),
        ("Bottlerocket", "/etc/kubernetes/kubelet/config", "settings.kubernetes"),
        ("GKE", "/home/kubernetes/kubelet-config.yaml", "system configuration"),
        ("OpenShift", "/etc/kubernetes/kubelet.conf", "KubeletConfig object"),
        ("Talos", "/etc/kubernetes/kubelet.yaml", "machine.kubelet.extraConfig"),
    ],
)
def test_where_a_change_would_not_last_it_says_what_to_set(tmp_path, name, file, where):
    services = made(tmp_path, name, {file: STATIC}, "static")
    before = services.files()
    with pytest.raises(UnfitError, match=rf"not last on {name}.*{where}.*\n  cpuManagerPolicy: no"):
        enable(services)
    assert (services.files(), services.restarts) == (before, [])


def test_a_kubelet_from_before_safe_drop_ins_is_not_touched(tmp_path):
    services = static(tmp_path)
    services.kubelet_version, before = "v1.28.15", services.files()
    with pytest.raises(UnfitError, match=r"it is v1\.28.*\n  cpuManagerPolicy: none"):
        enable(services)
    assert (services.files(), services.restarts) == (before, [])


def test_the_proxy_is_there_for_as_long_as_the_kubelet_uses_it(tmp_path):
    services = static(tmp_path)
    before = services.files()
    enable(services, shim="cri-proxy")
    assert services.restarts == ["corelet-cri-proxy.service", "kubelet.service", "corelet.service"]
    assert "corelet-cri" in services.settings["containerRuntimeEndpoint"].text()
    with pytest.raises(UnfitError, match=r"corelet-cri-proxy\.service is installed"):
        enable(services, shim="nri")
    services.broken = lambda _: "corelet-cri-proxy.service" not in services.active
    disable(services)
    assert_as_before(services, before)


def test_for_a_pod_the_kubelets_options_must_be_among_its_settings(tmp_path):
    services = static(tmp_path)
    own = services.tree.write("/pod.yaml", {"corelet": {"mode": "kubelet"}})
    with pytest.raises(UnfitError, match='full-pcpus-only: "true"'):
        enable(services, program="", config=[own])
    services.tree.write("/pod.yaml", {"corelet": {"mode": "kubelet", **OPTIONS}})
    enable(services, program="", config=[own])
    assert (services.policy, services.active) == ("none", {"kubelet.service"})
    assert services.state(OWN_STATE)["entries"] == PINNED


def test_the_way_back_is_refused_if_the_kubelet_would_not_start(tmp_path):
    services = static(tmp_path)
    enable(services)
    services.tree.write(KUBEADMS, STATIC | {"reservedSystemCPUs": "0-1"})
    with pytest.raises(UnfitError, match="would not start on corelet's state: it reserves 0-1"):
        disable(services)
    assert_enabled(services)


TABLE = '[plugins."io.containerd.nri.v1.nri"]\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, f"version = 2\n{TABLE}disable = false\n"),
        ("version = 2 # Mine", f"version = 2 # Mine\n{TABLE}disable = false\n"),
        (
            f"version = 2\n  {TABLE}    disable = true # Why\n[a]\ndisable = true\n",
            f"version = 2\n  {TABLE}    disable = false # Why\n[a]\ndisable = true\n",
        ),
        (
            f"version = 2\r\n{TABLE[:-1]}\r\ndisable = true\r\n",
            f"version = 2\r\n{TABLE[:-1]}\r\ndisable = false\r\n",
        ),
        ('version = 2\nimports = ["conf.d/*.toml"]\n',) * 2,
    ],
)
def test_nri_is_turned_on_by_the_least_change_and_that_is_put_back(tmp_path, before, after):
    file = "/etc/containerd/config.toml"
    services = made(tmp_path, files={file: before} if before else {})
    services.status = RuntimeStatus("containerd", "1.7.24~ds1", {}, {})
    services.nri, files = False, services.files()
    enable(services)
    assert (services.nri, services.node.read(file)) == (True, after)
    disable(services)
    assert (services.files(), services.restarts.count("containerd.service")) == (files, 1)
    assert services.node.read(file) == before


@pytest.mark.parametrize(
    ("name", "version", "text", "said"),
    [
        ("kubeadm", "1.6.20", "", "has no NRI: upgrade it, or use --shim cri-proxy"),
        ("kubeadm", "2.0.0", 'disabled_plugins = ["nri"]', "lists NRI in disabled_plugins"),
        ("kubeadm", "1.7.0", "version = 2\nplugins = {}", "in a way that corelet cannot edit"),
        ("AKS", "1.7.0", "", "put disable = false under"),
        ("k3s", "1.7.0-k3s1", "", "in a template beside /var/lib/rancher/k3s"),
    ],
)
def test_a_runtime_that_cannot_be_changed_is_not_touched(tmp_path, name, version, text, said):
    services = made(tmp_path, name, {"/etc/containerd/config.toml": text})
    services.status = RuntimeStatus("containerd", version, {}, {})
    services.nri = False
    with pytest.raises(UnfitError, match=said):
        enable(services)
    assert services.restarts == []


def test_an_upgrade_restarts_corelet_alone_and_keeps_the_first_releases_drop_in(tmp_path):
    old = {f"{UNITS}/{unit}": "[Service]\nExecStart=/usr/local/bin/corelet\n" for unit in OURS}
    old[f"{UNITS}/corelet.service.d/kubelet.conf"] = "[Service]\n"
    services = made(tmp_path, files=old | {KUBEADMS: HEADER})
    switch(services.node, "upgrade", partial(plans.upgrade, program=PROGRAM))
    assert services.restarts == ["corelet-nri.service", "corelet.service"]
    assert f"ExecStart={PROGRAM} serve" in services.node.read(f"{UNITS}/corelet.service")
    assert old.keys() <= services.files().keys()
    disable(services)
    assert not [path for path in services.files() if "corelet" in path]


def test_a_standalone_daemon_is_kept_out_of_a_kubelets_cgroups(tmp_path):
    services, planner = made(tmp_path), partial(plans.enable_standalone, program=PROGRAM)
    with pytest.raises(UnfitError, match="would write to its cgroups: give --shim nri"):
        switch(services.node, "enable", planner)
    services.tree.write(CONFIG, "corelet: {cgroupRoot: /batch}")
    switch(services.node, "enable", planner)
    assert services.restarts == ["corelet.service"]


def test_two_commands_do_not_overlap(tmp_path):
    services = static(tmp_path)
    with sole_switch(services.node), pytest.raises(UnfitError, match="another `corelet node`"):
        enable(services)


def test_the_command_shows_its_changes_and_says_how_it_ended(tmp_path, monkeypatch):
    services = static(tmp_path)
    monkeypatch.setattr(command, "LiveSystem", lambda *_: services)
    monkeypatch.setattr(command, "_program", lambda _: PROGRAM)
    run, before = partial(invoke, "node", "enable", "--root", tmp_path), services.files()
    shown = run("--dry-run")
    assert "create /etc/kubernetes/corelet.conf.d/zz-corelet.conf" in shown.stdout
    assert "+cpuManagerPolicy: none" in shown.stdout
    assert (shown.exit_code, run("--check").exit_code, services.files()) == (0, 1, before)

    services.broken = lambda unit: unit == "corelet.service"
    failed = run()
    assert (failed.exit_code, "(install and start corelet.service)" in failed.stderr) == (3, True)
    services.broken = lambda _: False
    assert run().stdout.endswith("no container ended or restarted, of 1\n")
    assert run("--check").exit_code == 0

    services.status = None
    assert (run().exit_code, "runtime does not answer" in run().stderr) == (1, True)


def test_from_a_home_folder_only_a_dry_run_is_made(tmp_path, monkeypatch):
    services = static(tmp_path)
    monkeypatch.setattr(command, "LiveSystem", lambda *_: services)
    monkeypatch.setattr(sys, "executable", "/home/someone/corelet/.venv/bin/python")
    run = partial(invoke, "node", "enable", "--root", tmp_path)
    shown, checked, refused = run("--dry-run"), run("--check"), run()
    assert (shown.exit_code, refused.exit_code, services.restarts) == (0, 1, [])
    assert "+cpuManagerPolicy: none" in shown.stdout
    assert (checked.stdout, "needs these changes" in checked.stderr) == (shown.stdout, True)
    assert "use deploy/install.sh" in refused.stderr


def test_an_upgrade_that_could_not_be_undone_does_not_outlast_its_services(tmp_path):
    services = made(tmp_path)
    enable(services)
    services.broken = lambda unit: unit == "corelet.service"
    with pytest.raises(SwitchError, match="Could not undo"):
        switch(services.node, "upgrade", partial(plans.upgrade, program=PROGRAM))
    for unit in OURS:  # As an earlier release's uninstaller does.
        services.stop(unit)
        services.node.write(f"{UNITS}/{unit}", None)
    services.broken = lambda _: False
    enable(services)
    assert services.active >= OURS
