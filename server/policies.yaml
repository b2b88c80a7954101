# `billet serve` lists a name here before it has a certificate signed for it, and until that has expired.
apiVersion: v1
kind: ConfigMap
metadata:
  name: billet-nodes
  namespace: kops-system
---
# Clusters such as kubeadm's approve a node's own renewals, which would defeat revocation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: billet-nodes
spec:
  # A fault here must not stop the cluster's other nodes.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ConfigMap}
  # The defaults are spelt out, or a second applier would be in conflict with the first.
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [certificates.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [certificatesigningrequests], scope: "*"}
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [nodes], scope: "*"}
  matchConditions:
    - {name: by-a-node, expression: "request.userInfo.username.startsWith('system:node:')"}
  variables:
    - {name: name, expression: "request.userInfo.username.substring(12)"}
    - {name: entry, expression: "has(params.data) && variables.name in params.data ? params.data[variables.name] : ''"}
  validations:
    - expression: "request.resource.resource == 'nodes' || variables.entry == ''"
      messageExpression: "variables.name + ' is a Billet host, and gets certificates only through billet serve'"
      reason: Forbidden
    - expression: "!variables.entry.startsWith('revoked')"
      messageExpression: "'the Billet host ' + variables.name + ' is revoked'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: billet-nodes
spec:
  policyName: billet-nodes
  paramRef: {name: billet-nodes, namespace: kops-system, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# A Node's pod ranges cannot change, so neither may those of its Host.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: billet-pod-ranges
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [kops.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [hosts], scope: "*"}
  matchConditions:
    - {name: of-billet, expression: "has(oldObject.metadata.annotations) && 'billet.dev/statement' in oldObject.metadata.annotations"}
  variables:
    - {name: before, expression: "has(oldObject.spec.podCIDRs) ? oldObject.spec.podCIDRs : []"}
    - {name: after, expression: "has(object.spec.podCIDRs) ? object.spec.podCIDRs : []"}
  validations:
    - expression: "size(variables.before) == 0 || sets.equivalent(variables.before, variables.after)"
      messageExpression: "'the pod ranges of ' + object.metadata.name + ' are set, and cannot change; revoke it and approve it again'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: billet-pod-ranges
spec:
  policyName: billet-pod-ranges
  validationActions: [Deny]
