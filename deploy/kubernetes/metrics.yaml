# One endpoint for each node, for a ServiceMonitor or for Prometheus's own discovery.
apiVersion: v1
kind: Service
metadata:
  name: corelet-metrics
spec:
  clusterIP: None
  # The metrics of a daemon that is not ready say why.
  publishNotReadyAddresses: true
  ports:
    - name: metrics
      port: 10270
      targetPort: metrics
