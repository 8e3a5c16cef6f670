{{- /*
Helm has no hook that runs on every node, and a pod cannot tell an uninstall from an upgrade. So
this Job gives the DaemonSet one last pod, which hands its node back, and waits for the rollout.
*/ -}}
{{- define "corelet.lastPod" -}}
serviceAccountName: corelet
automountServiceAccountToken: false
priorityClassName: {{ quote .Values.priorityClass.name }}
{{ include "corelet.nodePod" . }}
initContainers:
  - name: disable
    {{- include "corelet.container" . | nindent 4 }}
    command:
      - sh
      - -ec
      - |
        # Where corelet's own units run it, the pod never did.
        [ ! -e /host/etc/systemd/system/corelet.service ] || exit 0
        corelet node disable --root=/host
        rm -rf /host/var/lib/corelet /host/run/corelet
    {{- include "corelet.privileged" . | nindent 4 }}
    volumeMounts:
      - {{ include "corelet.hostMount" . | indent 8 | trim }}
      {{- include "corelet.cgroupMounts" . | nindent 6 }}
containers:
  - name: done
    {{- include "corelet.container" . | nindent 4 }}
    command: [sleep, infinity]
    securityContext:
      runAsUser: 65534
      {{- include "corelet.unprivileged" . | nindent 6 }}
volumes:
  {{- include "corelet.hostVolume" . | nindent 2 }}
  {{- include "corelet.cgroupVolumes" . | nindent 2 }}
{{- end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: corelet-hook
  {{- include "corelet.hookMetadata" (list . "pre-delete" -1) | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [corelet]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: corelet-hook
  {{- include "corelet.hookMetadata" (list . "pre-delete" 0) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: corelet-hook
subjects:
  - {kind: ServiceAccount, name: corelet-hook, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: corelet-uninstall
  {{- include "corelet.hookMetadata" (list . "pre-delete" 1) | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: corelet-hook
      nodeSelector: {kubernetes.io/os: linux}
      {{- include "corelet.pod" . | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "corelet.container" . | nindent 10 }}
          command: [python, -u, -c, {{ .Files.Get "files/last_rollout.py" | quote }}]
          args:
            - /var/run/secrets/kubernetes.io/serviceaccount
            - {{ include "corelet.lastPod" . | fromYaml | toJson | quote }}
          securityContext:
            runAsUser: 65534
            {{- include "corelet.unprivileged" . | nindent 12 }}
