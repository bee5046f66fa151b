# An 8B model on three GPUs of 24 GB or more, behind two routers.
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: qwen3-8b}
spec:
  model: {name: Qwen/Qwen3-8B, servedName: chat, maxLength: 16384}
  device: cuda
  ctx:
    resources: {requests: {cpu: "4", memory: 24Gi}}
  gen:
    replicas: 2
    speculativeTokens: 4
    resources: {requests: {cpu: "4", memory: 24Gi}}
  router: {replicas: 2, localPrefillMaxTokens: 128}
