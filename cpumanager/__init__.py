"""Which CPUs a pod gets: CPU sets, topology, allocator, hints and the pod plan. No I/O."""
