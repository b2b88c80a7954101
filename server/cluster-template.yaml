apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
  namespace: billet-machines
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: BilletCluster, name: "${CLUSTER_NAME}"}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: BilletControlPlane, name: "${CLUSTER_NAME}"}
---
apiVersion: controlplane.cluster.x-k8s.io/v1alpha1
kind: BilletControlPlane
metadata:
  name: ${CLUSTER_NAME}
  namespace: billet-machines
spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: BilletCluster
metadata:
  name: ${CLUSTER_NAME}
  namespace: billet-machines
spec: {}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: ${CLUSTER_NAME}-workers
  namespace: billet-machines
spec:
  clusterName: ${CLUSTER_NAME}
  replicas: ${WORKER_MACHINE_COUNT}
  selector: {matchLabels: {cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"}}
  # A pool may have no host to spare.
  rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}}
  template:
    metadata: {labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"}}
    spec:
      clusterName: ${CLUSTER_NAME}
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: BilletConfigTemplate, name: "${CLUSTER_NAME}-workers"}
      infrastructureRef:
        {apiGroup: infrastructure.cluster.x-k8s.io, kind: BilletMachineTemplate, name: "${CLUSTER_NAME}-workers"}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: BilletMachineTemplate
metadata:
  name: ${CLUSTER_NAME}-workers
  namespace: billet-machines
spec:
  template:
    spec:
      hostSelector: {matchLabels: {billet.dev/pool: "${BILLET_POOL:=workers}"}}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1alpha1
kind: BilletConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-workers
  namespace: billet-machines
spec:
  template:
    spec:
      config: |
        version = 1
