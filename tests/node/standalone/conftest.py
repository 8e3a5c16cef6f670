"""One daemon for each cgroup driver serves all of these tests, as it is slow to start."""

import pytest

from guest.workloads import workloads
from support.daemon import daemon_in_folder
from support.kernel import own_cgroup_root

# The periodic pass must not hide a value that was written wrongly, or lost in a reload.
CONFIG = {"cpuManagerReconcilePeriod": "1h"}


@pytest.fixture(scope="package", params=["cgroupfs", "systemd"])
def driver(request):
    return request.param


@pytest.fixture(scope="package")
def daemon(driver):
    with (
        own_cgroup_root() as root,
        daemon_in_folder(config=CONFIG, topology=None, driver=driver, root=root) as daemon,
    ):
        yield daemon.start()


@pytest.fixture
def node(daemon):
    """Admits pods and starts processes in them, on a node that has none."""
    with workloads(daemon.client) as started:
        yield started


@pytest.fixture
def reconfigure(daemon):
    def reload(**settings):
        assert daemon.reload(CONFIG | settings)["event"] == "reloaded"

    yield reload
    reload()
