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
                lastSeen: {type: integer, format: int64, description: "Unix seconds, refreshed every ten minutes, and every minute while its Node is silent."}
                rejected: {type: boolean, description: "Set by `billet host reject`, `revoke` and `replace`."}
                idle: {type: boolean, description: "Whether it is of a pool, and runs nothing."}
                claim: {type: string, maxLength: 253, description: "The claim whose pods and volumes are on its DATA."}
                via:
                  description: The address by which the machine reached the server, and the server's public key.
                  type: object
                  properties: {server: {type: string}, key: {type: string}}
                attestation:
                  description: What the server has made of the machine's last attestation.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                config:
                  description: The host's own config sources, and what it has made of its HostConfigs.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                update:
                  description: The release that the host runs, how far it is with the next, and those that have failed.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hostconfigs.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: HostConfig, listKind: HostConfigList, plural: hostconfigs, singular: hostconfig}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Group, type: string, jsonPath: .spec.instanceGroup}
        - {name: Host, type: string, jsonPath: .spec.host}
      schema:
        openAPIV3Schema:
          description: Site config for every approved host, for one instance group or for one host.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - {rule: "!has(self.instanceGroup) || !has(self.host)", message: "give instanceGroup or host, not both"}
              properties:
                instanceGroup: {type: string, minLength: 1, maxLength: 253}
                host: {type: string, maxLength: 63, pattern: "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"}
                config: {type: string, maxLength: 131072, description: "A site config, in TOML."}
                claim: {type: string, maxLength: 253, description: "Who has the host out of its pool."}
                released: {type: string, maxLength: 253, description: "A claim that has ended. If the host holds that one, it erases its DATA."}
                secrets:
                  description: Names of Secrets in billet-secrets, with logins for registries or for the proxy.
                  type: array
                  maxItems: 16
                  items: {type: string, maxLength: 253, pattern: "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podpools.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: PodPool, listKind: PodPoolList, plural: podpools, singular: podpool}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: CIDR, type: string, jsonPath: .spec.cidr}
        - {name: Length, type: integer, jsonPath: .spec.prefixLength}
        - {name: Group, type: string, jsonPath: .spec.instanceGroup}
      schema:
        openAPIV3Schema:
          description: A range from which `billet host approve` gives each host a part for its pods.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [cidr]
              properties:
                cidr: {type: string, format: cidr}
                prefixLength: {type: integer, minimum: 8, maximum: 126, description: The length of each part.}
                instanceGroup: {type: string, minLength: 1, maxLength: 253}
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
  - {apiGroups: [billet.dev], resources: [hostconfigs], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [billet.dev], resources: [trustpolicies], verbs: [list, watch]}
  - {apiGroups: [billet.dev], resources: [rollouts], verbs: [get, list, watch]}
  - {apiGroups: [billet.dev], resources: [rollouts/status], verbs: [update]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [billet.dev], resources: [hostqueries, hostactions], verbs: [list, watch, delete]}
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
