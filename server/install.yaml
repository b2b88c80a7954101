apiVersion: v1
kind: Namespace
metadata:
  name: kops-system
---
# Secrets in this namespace go to the approved hosts whose HostConfigs name them.
apiVersion: v1
kind: Namespace
metadata:
  name: billet-secrets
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
# The identity of `billet serve`. It may read Hosts, but not write them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: billet-server
  namespace: kops-system
---
# The identity of kube-proxy on Billet hosts, and of the agent where it reads about other nodes.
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
  - {apiGroups: [billet.dev], resources: [hostconfigs], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [billet.dev], resources: [hostconfigs/status], verbs: [patch]}
  - {apiGroups: [billet.dev], resources: [trustpolicies], verbs: [list, watch]}
  - {apiGroups: [billet.dev], resources: [rollouts], verbs: [get, list, watch]}
  - {apiGroups: [billet.dev], resources: [rollouts/status], verbs: [update]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [billet.dev], resources: [hostqueries, hostactions], verbs: [list, watch, delete]}
  - {apiGroups: [billet.dev], resources: [hostprobes], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [billet-server-key], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [billet-nodes], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [billet-server], verbs: [get, patch]}
  # For those three, if they are missing. A right to create cannot be narrowed by name.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [billet-node], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: billet-server
  namespace: billet-secrets
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: billet-server
  namespace: billet-secrets
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: billet-server}
subjects: [{kind: ServiceAccount, name: billet-server, namespace: kops-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-server
rules:
  # To have kubelet certificates signed.
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, watch, delete]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
    verbs: [approve]
  # To know which names and addresses are taken, and to give Nodes their Hosts' labels, taints and pod ranges.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  # To drain a Node for its update.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To see that kubelet is alive after it.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
  # To tell hosts where the cluster is.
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
---
# What a host needs to enforce NetworkPolicies. Hosts of kOps and of Billet's control planes are system:kube-proxy.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-network-policy
rules:
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: billet-network-policy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: billet-network-policy}
subjects:
  - {kind: ServiceAccount, name: billet-node, namespace: kops-system}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:kube-proxy"}
---
# In the mesh, a host takes as peers only those that have a Host.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: billet-mesh
  namespace: kops-system
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: billet-mesh
  namespace: kops-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: billet-mesh}
subjects:
  - {kind: ServiceAccount, name: billet-node, namespace: kops-system}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:kube-proxy"}
