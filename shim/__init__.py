"""Between a kubelet's container runtime and the daemon: the NRI plugin and the CRI proxy.

Each shim translates its runtime's calls for `core.Core`, which keeps an `inventory` of what runs
and tells the daemon through a `link`. The inventory is the truth and each call only a short cut:
whenever one is missed, the whole inventory is sent instead. Everything runs on one event loop.
"""
