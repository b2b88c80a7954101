apiVersion: apps/v1
kind: Deployment
metadata:
  name: billet-server
  namespace: kops-system
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {app.kubernetes.io/name: billet-server}}
  template:
    metadata: {labels: {app.kubernetes.io/name: billet-server}}
    spec:
      serviceAccountName: billet-server
      priorityClassName: system-cluster-critical
      # A worker could read the server's key, and could not start it again once its own certificate had expired.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]}]
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app.kubernetes.io/name: billet-server}}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: billet
          image: IMAGE
          args: [serve, "--health=[::]:7444", "--review=127.0.0.1:7445"]
          ports: [{name: enrol, containerPort: 7443}, {name: health, containerPort: 7444}]
          readinessProbe: {httpGet: {path: /readyz, port: health}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: health}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: billet-server
  namespace: kops-system
spec:
  type: NodePort
  ipFamilyPolicy: PreferDualStack
  # The server's limits go by the address that a host connects from.
  externalTrafficPolicy: Local
  selector: {app.kubernetes.io/name: billet-server}
  ports: [{name: enrol, port: 7443, targetPort: enrol, nodePort: 30443}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: billet-server
  namespace: kops-system
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: billet-server}}
