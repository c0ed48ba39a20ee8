apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tenure
  labels:
    app.kubernetes.io/name: tenure
spec:
  maxUnavailable: 1
  # Without a quorum no pod is ready, and a drain could otherwise not move even a broken one.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tenure
