# Three nodes on one Postgres. This example has not been run on a cluster.
# It needs your build of the Dockerfile as `image`, and:
#   kubectl create secret generic estorno --from-literal=DATABASE_URL=... --from-literal=ESTORNO_TOKEN=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: estorno
data:
  estorno.toml: |
    database = "${DATABASE_URL}"
    listen = "0.0.0.0:7070"
    token = "${ESTORNO_TOKEN}"

    [[route]]
    name = "billing"
    to = "http://billing/events"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: estorno
spec:
  replicas: 3
  selector:
    matchLabels: {app: estorno}
  template:
    metadata:
      labels: {app: estorno}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      volumes:
        - name: config
          configMap: {name: estorno}
      initContainers:
        - name: migrate
          image: estorno:0.1.0
          args: [migrate]
          envFrom: [{secretRef: {name: estorno}}]
          volumeMounts: [{name: config, mountPath: /etc/estorno}]
      containers:
        - name: estorno
          image: estorno:0.1.0
          args: [run, --json]
          envFrom: [{secretRef: {name: estorno}}]
          volumeMounts: [{name: config, mountPath: /etc/estorno}]
          ports: [{name: http, containerPort: 7070}]
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
---
apiVersion: v1
kind: Service
metadata:
  name: estorno
spec:
  selector: {app: estorno}
  ports: [{name: http, port: 7070, targetPort: http}]
