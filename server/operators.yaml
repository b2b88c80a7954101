# What operators create to be let through to a host. They are two kinds, so that RBAC can tell reading from changing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hostqueries.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: HostQuery, listKind: HostQueryList, plural: hostqueries, singular: hostquery}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: Leave for the holder of a key to read a host once. `billet` makes it, and the server deletes it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [host, order, key, user]
              properties:
                host: {type: string, maxLength: 253}
                order: {type: object, x-kubernetes-preserve-unknown-fields: true}
                key: {type: string, maxLength: 128}
                user: {type: string, maxLength: 1024}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hostactions.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: HostAction, listKind: HostActionList, plural: hostactions, singular: hostaction}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: Leave for the holder of a key to change a host once. `billet` makes it, and the server deletes it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [host, order, key, user]
              properties:
                host: {type: string, maxLength: 253}
                order: {type: object, x-kubernetes-preserve-unknown-fields: true}
                key: {type: string, maxLength: 128}
                user: {type: string, maxLength: 1024}
---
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
      - {apiGroups: [billet.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [hostqueries, hostactions], scope: "*"}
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
# Three roles for people. Nobody is bound to them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-reader
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostqueries], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-operator
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostreports], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [billet.dev], resources: [hostqueries, hostactions], verbs: [create]}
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
