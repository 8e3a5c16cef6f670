# Three pods, each of an init container with 1 CPU and a main container with 2. The scheduler counts
# 6 CPUs. On eight-cpus.lscpu the kubelet's static policy holds 7 for them, and corelet 6.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tdeploy
spec:
  replicas: 3
  selector:
    matchLabels: {app: tdeploy}
  template:
    metadata:
      labels: {app: tdeploy}
    spec:
      initContainers:
        - name: init
          image: busybox
          resources:
            limits: {cpu: 1, memory: 64Mi}
      containers:
        - name: main
          image: busybox
          resources:
            limits: {cpu: 2, memory: 64Mi}
