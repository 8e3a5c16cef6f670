"""The kubelet's PodResources API, which corelet both reads and serves."""

SERVICE = "v1.PodResourcesLister"
