"""The real engine, store and cgroup drivers on a machine in memory, with a fault at each operation.

A seed gives a workload. Each of its steps is run once to list its operations, and then once more
from a snapshot for each operation and each fault that can strike it.
"""
