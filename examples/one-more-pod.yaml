# Fits beside three-pods.yaml by the scheduler's count. The kubelet refuses it; corelet does not.
apiVersion: v1
kind: Pod
metadata:
  name: one-more
spec:
  containers:
    - name: main
      image: busybox
      resources:
        limits: {cpu: 1, memory: 64Mi}
