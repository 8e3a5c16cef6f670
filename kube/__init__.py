"""Kubernetes values: quantities, pods, selectors and the files that hold them."""
