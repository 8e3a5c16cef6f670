# A configuration that keeps each container within one NUMA node, on whole cores.
reservedSystemCPUs: "0,24"
topologyManagerPolicy: single-numa-node
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
