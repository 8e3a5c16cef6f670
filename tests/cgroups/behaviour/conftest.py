"""One suite for every back end. tests/node/cgroups links here, for real systemd and cgroup v2."""

import socket

from support.rigs import FAKES, rig_fixture

# A real systemd is put through reloads, so only the test node's is used.
IN_TEST_NODE = socket.gethostname() == "test-node"

rig = rig_fixture(["real-cgroupfs", "real-systemd"] if IN_TEST_NODE else [*FAKES, "real-cgroupfs"])
