import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cgroups.drivers.slices import per_second, saved_rate, with_rate
from corelet.cgroups.drivers.values import container_weight, hugetlb, pod_weight
from corelet.cgroups.drivers.wanted import NodeLimits, Quota, container_quota, pod_quota
from corelet.cpumanager.cpuset import CpuSet
from support.builders.pods import app, init, pod
from support.rigs import grant

NODE = NodeLimits(CpuSet.parse("0-7"), cpu_milli=8000)


def test_weights_are_the_kubelets_for_pods_and_the_runtimes_for_containers():
    millis = [0, 100, 250, 500, 1000, 2000, 4000, 64000, 999_000]
    assert [pod_weight(m, 2) for m in millis] == [1, 4, 10, 20, 39, 79, 157, 2500, 10000]
    assert [container_weight(m, 2) for m in millis] == [1, 17, 35, 59, 100, 174, 303, 3023, 10000]


def test_page_sizes_are_spelt_as_the_kernel_does():
    sizes = [64 << 10, 2 << 20, 1 << 30]
    assert list(map(hugetlb, sizes)) == ["hugetlb.64KB", "hugetlb.2MB", "hugetlb.1GB"]


@pytest.mark.parametrize(
    ("granted", "on_pod", "on_main"),
    [
        (grant(pod("a", "417m", overhead={"cpu": "100m"})), 51700, 41700),
        (grant(pod("a", init("900m"), app("417m"))), 90000, 41700),
        (grant(pod("a", init(), app("417m"))), -1, 41700),
        (grant(pod("a", app(), limits={"cpu": "700m"})), 70000, 70000),
        (grant(pod("a", init(1), app("417m")), init="1"), -1, 41700),
        (grant(pod("a", 2), main="1-2"), -1, -1),
        (grant(pod("a", 2)), 200000, 200000),
    ],
)
def test_which_levels_have_a_quota(granted, on_pod, on_main):
    assert (pod_quota(NODE, granted), container_quota(NODE, granted, "main")) == (on_pod, on_main)


@given(milli=st.integers(1, 500_000), period=st.integers(1000, 1_000_000))
def test_systemd_arrives_at_the_exact_quota_from_what_is_saved(milli, period):
    quota = milli * period // 1000
    rate = saved_rate(with_rate("[Slice]\nCPUQuota=0%\n", per_second(Quota(quota, period))))
    assert rate * period // 1_000_000 == quota
