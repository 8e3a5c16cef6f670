"""Making the kernel agree: cgroup names, wanted values, write order and back ends."""
