"""The chart, as far as it goes without a node. The rest is in tests/node/kubeadm."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from corelet import __version__
from corelet.cli.main import main
from corelet.config.config import OWN_SETTINGS, Mode, load_config
from corelet.cpumanager.policy import OPTIONS
from support import kubernetes_programs
from support.chart import CHART, helm, kubectl_apply, render
from support.commands import run
from support.control_plane import control_plane
from support.daemon import daemon_in_folder
from support.processes import running
from support.waiting import wait_for_value, wait_until

DAEMON_SET = "/apis/apps/v1/namespaces/corelet/daemonsets/corelet"
PODS = "/api/v1/namespaces/corelet/pods"
SCHEMA = json.loads((CHART / "values.schema.json").read_text())
METRICS = dict.fromkeys(("expose", "serviceMonitor", "alerts", "dashboard"), True)
EVERYTHING = {
    "image": {"pullSecrets": ["key"]},
    "settings": {"quotaBackstop": True},
    "node": {"prepare": True},
    "credentials": "serviceAccount",
    "metrics": METRICS | {"labels": {"release": "monitoring"}},
    "priorityClass": {"quota": True},
    "openshift": True,
    "maxUnavailable": "10%",
}


def pod_of(objects, kind="DaemonSet", name="corelet"):
    return objects[kind, name]["spec"]["template"]


def test_it_lints_and_has_corelets_version():
    helm("lint", "--strict", CHART)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)


def test_the_kustomize_base_is_current():
    path = f"{Path(kubernetes_programs.find('helm')).parent}:{os.defpath}"
    rendered = run(CHART.parent / "render", env={"PATH": path, "KUBECONFIG": os.devnull})
    kept = (CHART.parent / "kubernetes/corelet.yaml").read_text().strip()
    assert kept == rendered, "run `make manifests`"


def test_the_schema_has_every_setting_of_corelets_own():
    settings = SCHEMA["properties"]["settings"]["properties"]
    assert set(OWN_SETTINGS) - settings.keys() == {"mode"}
    assert settings["cpuManagerPolicyOptions"]["properties"].keys() == set(OPTIONS)


def test_blocks_loans_and_shared_cpus_can_be_turned_on(tmp_path):
    settings = {
        "featureGates": {"PodLevelResourceManagers": True},
        "lendInitSurplus": True,
        "isolation": {"allow": ["shared-cpus"]},
    }
    text = render(settings=settings)["ConfigMap", "corelet"]["data"]["config.yaml"]
    (tmp_path / "config.yaml").write_text(text)
    config = load_config([tmp_path / "config.yaml"])
    assert config.pod_level_cpus
    assert config.lend_init_surplus
    assert config.isolation.allow == {"shared-cpus"}


def test_settings_reach_the_daemon_and_leave_its_pod_as_it_is(tmp_path):
    settings = {"reservedSystemCPUs": 0, "cpuManagerPolicyOptions": {"full-pcpus-only": True}}
    objects = render(settings=settings)
    (tmp_path / "config.yaml").write_text(objects["ConfigMap", "corelet"]["data"]["config.yaml"])
    config = load_config([tmp_path / "config.yaml"])
    assert (config.mode, str(config.reserved_cpus)) == (Mode.KUBELET, "0")
    assert config.policy.full_pcpus_only
    assert pod_of(objects) == pod_of(render())


def test_the_daemon_follows_a_config_map_as_the_kubelet_swaps_it():
    with daemon_in_folder("--watch-config") as daemon:
        folder = daemon.config_file.parent

        def project(version, reserved):
            (folder / version).mkdir()
            (folder / version / "config").write_text(f"reservedSystemCPUs: {reserved}")
            (folder / "..new").symlink_to(version)
            (folder / "..new").replace(folder / "..data")

        project("first", "0")
        daemon.config_file.unlink(missing_ok=True)
        daemon.config_file.symlink_to("..data/config")
        status = daemon.start().client.status
        project("invalid", "none")
        wait_until(lambda: "not reloaded" in daemon.log_file.read_text(), "the refusal")
        assert status().reserved == "0"
        project("second", "0-1")
        wait_for_value(lambda: status().reserved, "0-1")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"prepare": True}, "prepare"),
        ({"credentials": "token"}, "serviceAccount"),
        ({"maxUnavailable": 0}, "maxUnavailable"),
        ({"settings": {"mode": "standalone"}}, "mode"),
        ({"settings": {"topologyManagerPolicy": "strict"}}, "restricted"),
        ({"settings": {"cpuManagerPolicyOptions": {"full-pcpu-only": True}}}, "full-pcpu-only"),
        ({"settings": {"quotaBackstop": True}}, "needs credentials=serviceAccount"),
        ({"metrics": {"serviceMonitor": True}}, "needs metrics.expose=true"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, said):
    with pytest.raises(RuntimeError, match=said):
        render(**values)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["default", "everything"])
def test_each_containers_flags_exist_and_its_files_are_mounted(values):
    objects = render(**values)
    for pod in (pod_of(objects)["spec"], pod_of(objects, "Job", "corelet-check")["spec"]):
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            command, flags = main, container["args"]
            while not flags[0].startswith("--"):
                command, flags = command.get_command(None, flags[0]), flags[1:]
            # The folders that the flags name are the pod's, and need not exist here.
            flags = [flag for flag in flags if flag != "--root=/host"]
            parsed = command.make_context(command.name, flags).params
            mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
            paths = [*parsed["config"], *map(parsed.get, ("socket", "runtime", "state_dir"))]
            assert all(any(map(path.is_relative_to, mounts)) for path in paths if path)
            assert ("--root=/host" in container["args"]) == ("/host" in mounts)


def test_by_default_the_pod_has_no_token_and_serves_on_loopback():
    objects = render()
    pod = pod_of(objects)["spec"]
    assert not pod["automountServiceAccountToken"]
    assert not objects["ClusterRole", "corelet"]["rules"]
    assert "--metrics-address=127.0.0.1:10270" in pod["containers"][0]["args"]


def test_the_monitor_leads_to_the_daemon_and_the_files_arrive_whole():
    objects = render(metrics=METRICS)
    monitor, service = objects["ServiceMonitor", "corelet"], objects["Service", "corelet-metrics"]
    pod, [port] = pod_of(objects), service["spec"]["ports"]
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["spec"]["endpoints"][0]["port"] == port["name"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert pod["spec"]["containers"][0]["ports"][0]["name"] == port["targetPort"]
    assert "--metrics-address=[$(HOST_IP)]:10270" in pod["spec"]["containers"][0]["args"]

    rules, dashboard = (CHART / "files" / name for name in ("rules.yaml", "dashboard.json"))
    assert objects["PrometheusRule", "corelet"]["spec"] == yaml.safe_load(rules.read_text())
    shipped = objects["ConfigMap", "corelet-dashboard"]["data"]["corelet.json"]
    assert shipped == dashboard.read_text()


def test_uninstalling_waits_for_every_node_and_names_one_that_fails(tmp_path):
    """The controllers are real, and so is the hook's role. The test reports as kubelets would."""
    objects = render(**EVERYTHING | {"metrics": {"expose": True, "dashboard": True}})
    [job] = pod_of(objects, "Job", "corelet-uninstall")["spec"]["containers"]
    with control_plane(tmp_path) as api:
        kubectl_apply(tmp_path, f"--filename={CHART.parent}/kubernetes/namespace.yaml")
        kubectl_apply(tmp_path, objects=objects.values())
        for name in "ab":
            labels = {"kubernetes.io/os": "linux"}
            status = {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "10"}}
            node = {"metadata": {"name": name, "labels": labels}, "status": status}
            api.create("/api/v1/nodes", node)

        account = tmp_path / "account"
        account.mkdir()
        asked = "/api/v1/namespaces/corelet/serviceaccounts/corelet-hook/token"
        (account / "token").write_text(api.create(asked, {"spec": {}})["status"]["token"])
        (account / "ca.crt").write_text(api.certificate)
        (account / "namespace").write_text("corelet")
        port = f"KUBERNETES_SERVICE_PORT={urlsplit(api.url).port}"
        hook = ["env", "KUBERNETES_SERVICE_HOST=127.0.0.1", port, sys.executable]
        hook += [*job["command"][1:], account, job["args"][1]]

        def last_pod(node):
            for pod in api.get(f"{PODS}?fieldSelector=spec.nodeName={node}")["items"]:
                path = f"{PODS}/{pod['metadata']['name']}"
                if "deletionTimestamp" in pod["metadata"]:
                    api.delete(path, gracePeriodSeconds=0)
                elif pod["spec"]["containers"][0]["name"] == "done":
                    return path
            return None

        def report(node, *, ready, **step):
            status = {
                "conditions": [{"type": "Ready", "status": str(ready)}],
                "initContainerStatuses": [{"name": "disable", "ready": ready, **step}],
            }
            path = wait_until(lambda: last_pod(node), f"the last pod on {node}")
            api.patch(f"{path}/status", {"status": status})

        log, before = tmp_path / "hook.log", api.get(DAEMON_SET)["spec"]
        says_status = ["sh", "-c", 'timeout 120 "$@"; echo "status $?"', "sh", *hook]
        with running(says_status, log) as check_alive:
            report("a", ready=True)
            wait_until(lambda: last_pod("b") and "these nodes: b\n" in log.read_text(), "the wait")
            check_alive()
            failure = {"terminated": {"exitCode": 1, "reason": "Error", "message": "disk full"}}
            report("b", ready=False, restartCount=2, lastState=failure)
            wait_until(lambda: "\nstatus " in log.read_text(), "the hook to end")
        assert log.read_text().endswith("every node:\ndisk full\nstatus 1\n")
        assert "b was not handed back" in log.read_text()
        assert api.get(DAEMON_SET)["spec"] == before

        wait_until(lambda: not last_pod("b"), "the failed pod to be replaced")
        with running(says_status, log):
            wait_until(lambda: api.get(DAEMON_SET)["spec"] != before, "the second try")
            report("b", ready=True)
            report("a", ready=True)
            done = "Every node has been handed back.\nstatus 0\n"
            wait_until(lambda: log.read_text().endswith(done), "the end")

        api.delete(DAEMON_SET)
        assert run(*hook, timeout=60).endswith("nothing to undo.")
