apiVersion: v1
kind: Namespace
metadata:
  name: corelet
  labels:
    pod-security.kubernetes.io/enforce: privileged
