# Lets the server write the Hosts of the machines that a TrustPolicy lists. RBAC cannot hold it to those.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: billet-server-admits
  namespace: kops-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: billet-reviewer}
subjects: [{kind: ServiceAccount, name: billet-server, namespace: kops-system}]
