apiVersion: v1
kind: Namespace
metadata:
  name: kops-system
---
# The same schema as kOps's. Where kOps has already installed it, `billet install` leaves it alone.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hosts.kops.k8s.io
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes/enhancements/pull/1111
spec:
  group: kops.k8s.io
  scope: Namespaced
  names: {kind: Host, listKind: HostList, plural: hosts, singular: host}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: A machine that may join as the Node of the same name. Its existence is the approval.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                instanceGroup: {type: string}
                podCIDRs: {type: array, items: {type: string}}
                publicKey: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hostreports.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: HostReport, listKind: HostReportList, plural: hostreports, singular: hostreport}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What a machine last told the enrolment server, named by its fingerprint. It grants nothing.
          type: object
          properties:
            spec:
              type: object
              properties:
                statement: {type: string, maxLength: 16384}
                signature: {type: string, maxLength: 128}
                source: {type: string, description: The address that the machine connected from.}
                lastSeen: {type: integer, format: int64, description: "Unix seconds, refreshed every ten minutes."}
                rejected: {type: boolean, description: Set by `billet host reject`.}
---
# The identity of `billet serve`. It may read Hosts, but not write them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: billet-server
  namespace: kops-system
---
# The identity of kube-proxy on Billet hosts.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: billet-node
  namespace: kops-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: billet-server
  namespace: kops-system
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [get, list, watch]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [billet-server-key], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [billet-node], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-server
rules:
  # To have kubelet certificates signed.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, delete]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
    verbs: [approve]
  # To know which names and addresses are taken, and to tell hosts where the cluster is.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns, coredns, rke2-coredns-rke2-coredns], verbs: [get]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info, extension-apiserver-authentication, kube-root-ca.crt]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: billet-server
  namespace: kops-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: billet-server}
subjects: [{kind: ServiceAccount, name: billet-server, namespace: kops-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: billet-server
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: billet-server}
subjects: [{kind: ServiceAccount, name: billet-server, namespace: kops-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: billet-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: ServiceAccount, name: billet-node, namespace: kops-system}]
