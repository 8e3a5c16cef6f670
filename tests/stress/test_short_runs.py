import pytest

from stress import kills, soak


@pytest.mark.parametrize("driver", ["none", "cgroupfs"])
def test_sigkill_under_load_loses_nothing(driver):
    assert kills.run(4, driver)["kills"] == 4


def test_a_short_soak_leaves_no_thread_or_descriptor():
    samples = list(soak.run(160))
    assert samples[-1].admitted == 160
    assert soak.growth(samples) == []
    leaky = [each._replace(descriptors=each.admitted) for each in samples]
    assert soak.growth(leaky) == ["descriptors"]
