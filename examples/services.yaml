# On two-sockets.lscpu with one-numa-node.yaml, the last pod is refused though 6 CPUs are free.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      initContainers:
        - {name: init, image: busybox, resources: {limits: {cpu: 2, memory: 1Gi}}}
      containers:
        - {name: main, image: busybox, resources: {limits: {cpu: 12, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - {name: main, image: busybox, resources: {limits: {cpu: 417m, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: encoder}
spec:
  replicas: 2
  selector: {matchLabels: {app: encoder}}
  template:
    metadata: {labels: {app: encoder}}
    spec:
      containers:
        - {name: main, image: busybox, resources: {limits: {cpu: 8, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: indexer}
spec:
  replicas: 1
  selector: {matchLabels: {app: indexer}}
  template:
    metadata: {labels: {app: indexer}}
    spec:
      containers:
        - {name: main, image: busybox, resources: {limits: {cpu: 6, memory: 1Gi}}}
