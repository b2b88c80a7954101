# kops-controller checks tokens against Hosts, and kOps does not give it the right to read them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: billet-kops-controller
rules:
  - {apiGroups: [kops.k8s.io], resources: [hosts], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: billet-kops-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: billet-kops-controller}
subjects: [{kind: ServiceAccount, name: kops-controller, namespace: kube-system}]
