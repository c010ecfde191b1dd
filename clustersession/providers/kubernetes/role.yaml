apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: clustersession
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
