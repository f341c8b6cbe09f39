# The example worker on Kubernetes. Build compose/Dockerfile, put its name in `image`, and store the URL:
#
#   kubectl create secret generic billing --from-literal=broker=kafka://kafka:9092
#   kubectl apply -f compose/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
spec:
  replicas: 2
  selector:
    matchLabels: {app: billing}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: billing}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # TIDEGATE_GRACE, and then time to settle and to leave the group.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: billing:0.1.0
          command: [tidegate, run, "examples.billing:app"]
          env:
            - name: TIDEGATE_BROKER
              valueFrom:
                secretKeyRef: {name: billing, key: broker}
            - {name: TIDEGATE_METRICS, value: "0.0.0.0:9464"}
            - {name: TIDEGATE_GRACE, value: 25s}
          ports:
            - {name: metrics, containerPort: 9464}
          # The port opens once the broker is reached and the lifespans have started. They get 2 minutes.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            # The memory signal reads this limit, and slows intake before it is reached.
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: billing
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: billing}
