apiVersion: v1
kind: ServiceAccount
metadata:
  name: corelet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: corelet
rules:
  # The plugin asks only for its own node's pods, but RBAC cannot say so.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: corelet
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: corelet
subjects:
  - kind: ServiceAccount
    name: corelet
