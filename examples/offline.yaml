# With no internet: the claim is mounted at /models, and holds what this command wrote elsewhere.
#
#   hf download Qwen/Qwen3-8B --local-dir qwen3-8b
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: weights}
spec:
  accessModes: [ReadWriteMany] # CTX and GEN may be on different nodes
  resources: {requests: {storage: 50Gi}}
---
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: offline}
spec:
  model: {name: /models/qwen3-8b, servedName: chat, claimName: weights}
