from support.daemon import start_daemon
from support.kernel import cgroup_root

__all__ = ["cgroup_root", "start_daemon"]
