# Gives each pod a name, such as tenure-1.tenure.tenure.svc. Peers and clients alike use those.
apiVersion: v1
kind: Service
metadata:
  name: tenure
  labels:
    app.kubernetes.io/name: tenure
spec:
  clusterIP: None
  # A node becomes ready by talking to its peers, so they must find it before then.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tenure
  ports:
    - name: tenure
      port: 7420
      targetPort: tenure
