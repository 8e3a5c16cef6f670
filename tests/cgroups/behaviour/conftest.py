"""One suite for every back end. tests/node/cgroups links here, for real systemd and cgroup v2."""

from support.rigs import FAKES, IN_TEST_NODE, REAL, rig_fixture

rig = rig_fixture(REAL if IN_TEST_NODE else FAKES + REAL)
