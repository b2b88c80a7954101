# The name that goes into the logs is that of whoever asks.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: billet-operators
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [billet.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [hostqueries, hostactions, hostprobes], scope: "*"}
  validations:
    - expression: "object.spec.user == request.userInfo.username"
      messageExpression: "'spec.user must be ' + request.userInfo.username"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: billet-operators
spec:
  policyName: billet-operators
  validationActions: [Deny]
---
# Pod ranges that are chosen, and whose Hosts are about to be written.
apiVersion: v1
kind: ConfigMap
metadata:
  name: billet-pod-ranges
  namespace: kops-system
---
# Roles for people. Nobody is bound to them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-reader
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports, hostconfigs], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [fleets, rollouts], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostqueries], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-operator
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports, hostconfigs], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [fleets, rollouts], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostqueries, hostactions], verbs: [create]}
---
# A capture shows whatever crosses a host in clear, and a probe reaches whatever the host does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-prober
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostprobes], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-reviewer
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list, create]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list, patch]}
  - {apiGroups: [billet.dev], resources: [podpools], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [billet-pod-ranges], verbs: [get, update]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
---
# For people who run `billet reconcile`. A Fleet's config can run anything on every host.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-releaser
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports, hostconfigs], verbs: [list]}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [fleets, rollouts], verbs: [get, create, update]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
