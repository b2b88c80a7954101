apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fleets.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: Fleet, listKind: FleetList, plural: fleets, singular: fleet}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Release, type: string, jsonPath: .spec.release}
        - {name: Channel, type: string, jsonPath: .spec.channel}
      schema:
        openAPIV3Schema:
          description: The release and config that hosts should have. Nothing happens until `billet reconcile --yes`.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - {rule: "self.metadata.name == 'default'", message: "a cluster has one Fleet, named default"}
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rollouts.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: Rollout, listKind: RolloutList, plural: rollouts, singular: rollout}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Release, type: string, jsonPath: .spec.target.release}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Left, type: integer, jsonPath: .status.left}
        - {name: Waiting, type: string, jsonPath: .status.waiting}
      schema:
        openAPIV3Schema:
          description: The Fleet as `billet reconcile --yes` last saw it, and how far `billet serve` has come with it.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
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
