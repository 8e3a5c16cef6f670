"""Between a kubelet's container runtime and the daemon: the NRI plugin and the CRI proxy."""
