apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tenure
  labels:
    app.kubernetes.io/name: tenure
spec:
  serviceName: tenure
  replicas: 3
  # A pod's ordinal is its node's id.
  ordinals:
    start: 1
  # The cluster forms only once all have met, so no pod can wait for another to be ready.
  podManagementPolicy: Parallel
  updateStrategy:
    type: RollingUpdate
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: tenure
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tenure
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: tenure
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tenure
      containers:
        - name: tenure
          image: tenure
          args: [serve]
          env:
            - name: TENURE_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: TENURE_CONFIG
              value: /etc/tenure/node-$(TENURE_ID).toml
            - name: TENURE_TLS_CERT
              value: /etc/tenure/node-$(TENURE_ID).crt
            - name: TENURE_TLS_KEY
              value: /etc/tenure/node-$(TENURE_ID).key
            - name: TENURE_LOG_FORMAT
              value: json
          ports:
            - name: tenure
              containerPort: 7420
          # A node answers nothing until it has loaded its data. This allows ten minutes.
          startupProbe:
            httpGet: {path: /healthz, port: tenure}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: tenure}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: tenure}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          # No limit on CPU: a throttled leader misses heartbeats, and is replaced.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/tenure
            # Whole, as a subPath would never see the Secret change.
            - name: settings
              mountPath: /etc/tenure
              readOnly: true
      volumes:
        - name: settings
          secret:
            secretName: tenure-nodes
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
