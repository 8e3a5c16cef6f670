# Two pods of the class `high` are allowed, and three are asked for.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: high
value: 10
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: two-high
spec:
  hard:
    pods: "2"
    requests.cpu: 2500m
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [high]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 3
  template:
    spec:
      priorityClassName: high
      containers:
        - name: main
          resources:
            requests: {cpu: 500m}
