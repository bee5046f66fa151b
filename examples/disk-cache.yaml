# Prompts that any CTX has computed are kept on a shared volume, and outlive its pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: kv-cache}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: cached}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  ctx:
    kvCache:
      connector: {name: disk, options: {path: /cache, maxBytes: 80Gi}}
    podTemplate:
      spec:
        volumes: [{name: cache, persistentVolumeClaim: {claimName: kv-cache}}]
        containers: [{name: worker, volumeMounts: [{name: cache, mountPath: /cache}]}]
