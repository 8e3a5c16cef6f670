"""A pod-level block, exclusive plus shared CPUs and a loan, all on one node and through each shim.

Siblings are 0-1, 2-3, 4-5 and 6-7, CPUs 0-3 are one NUMA node, and CPU 0 is reserved.
"""

from pathlib import Path

import pytest

from guest.beside_kubelet import NO_QUOTA, beside_kubelet, kubelet_fields, quotas, start_runtime
from guest.cluster import clean_cluster
from guest.containers import POD_SECONDS, cpus_at_start
from guest.installation import CONFIG
from guest.units import systemctl
from support.builders.pods import app, init, manifest, sharing
from support.waiting import wait_for_value

SETTINGS = """\
  featureGates: {PodLevelResourceManagers: true}
  topologyManagerPolicy: best-effort
  topologyManagerScope: pod
  lendInitSurplus: true
  isolation: {allow: [shared-cpus]}
"""


@pytest.fixture(params=["nri", "cri-proxy"])
def node(request, kubernetes):
    with clean_cluster() as cluster:
        cluster.configure_kubelet(**kubelet_fields(request.param))
        start_runtime(cluster, request.param)
        with beside_kubelet(cluster, request.param) as node:
            CONFIG.write_text(CONFIG.read_text() + SETTINGS)
            node.client.reload()
            cluster.start_kubelet()
            yield node


def test_each_container_has_its_cpus_and_quota(node):
    cluster, four = node.cluster, {"cpu": 4, "memory": "256Mi"}
    block = manifest("block", app(2, "a"), sharing(), app("417m", "c"), requests=four, limits=four)
    poller = manifest("poller", init(3), app(1), annotations={"corelet/shared-cpus": "main"})
    cluster.run(poller, manifest("bystander", app()))
    cluster.run(block)
    a, b, c = (cluster.container("block", name) for name in "abc")
    main, bystander = cluster.container("poller"), cluster.container("bystander")
    folder = Path(f"/proc/{main.pid}/root/run/corelet-cpus")

    def seen():
        return {
            "block": [(each.cpus, *quotas(each)) for each in (a, b, c)],
            "poller": (main.cpus, *quotas(main), (folder / "cpus").read_text()),
            "bystander": bystander.cpus,
        }

    wanted = {
        "block": [
            ("4-5", "400000 100000", NO_QUOTA),
            ("6-7", "400000 100000", "400000 100000"),
            ("6-7", "400000 100000", "41700 100000"),
        ],
        "poller": ("0-3", NO_QUOTA, NO_QUOTA, "CORELET_CPUS=1\nCORELET_SHARED_CPUS=0,2-3\n"),
        "bystander": "0,2-3",
    }
    wait_for_value(seen, wanted, seconds=30)
    at_start = [cpus_at_start(*each) for each in (("block", "b"), ("poller", "init"), ("poller",))]
    assert at_start == ["6-7", "1-3", "0-7"]
    assert {n: value for n, value in main.environment.items() if n.startswith("CORELET_")} == {
        "CORELET_CPUS": "1",
        "CORELET_SHARED_CPUS": "0,2-7",
        "CORELET_CPUS_FILE": "/run/corelet-cpus/cpus",
    }
    with pytest.raises(OSError, match="Read-only"):
        (folder / "other").touch()

    systemctl("restart", "corelet")
    systemctl("daemon-reload")
    wait_for_value(seen, wanted, seconds=POD_SECONDS / 2)

    cluster.delete("block")
    wait_for_value(lambda: (main.cpus, bystander.cpus), ("0-7", "0,2-7"), seconds=30)
    wait_for_value((folder / "cpus").read_text, "CORELET_CPUS=1\nCORELET_SHARED_CPUS=0,2-7\n")
    status = node.client.status()
    assert [pod.lent for pod in status.pods if pod.lent] == ["2-3"]
    assert not status.conflicts
