apiVersion: v1
kind: Namespace
metadata:
  name: tenure
  labels:
    pod-security.kubernetes.io/enforce: restricted
