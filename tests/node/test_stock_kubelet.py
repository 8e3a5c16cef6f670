"""The faults that corelet exists to cure, shown on a kubelet without it."""

from guest.containers import cpus_at_start
from support.pods import app, init, manifest


def test_policy_static_leaks_an_init_cpu_and_refuses_a_pod_that_fits(cluster):
    cluster.start(cpuManagerPolicy="static")

    names = ("a", "b", "c")
    for name in names:
        cluster.run(manifest(name, init(1), app(2)))
    placed = [(cpus_at_start(name, "init"), cluster.container(name).cpus) for name in names]
    assert placed == [("1", "2-3"), ("4", "4-5"), ("6", "6-7")]

    # Nothing runs on CPU 1.
    cluster.create(manifest("fourth", 1))
    assert cluster.wait_for_phase("fourth", "Failed")["reason"] == "UnexpectedAdmissionError"
