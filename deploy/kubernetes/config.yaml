# Read after the kubelet's own file. docs/configuration.md lists every setting.
corelet:
  mode: kubelet
