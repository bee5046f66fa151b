# On kind, or any cluster with no GPU. Each pod sizes its KV pool to its memory limit.
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: smol-cpu}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, servedName: smol}
  device: cpu
  ctx: &small
    resources: {requests: {cpu: 500m}, limits: {memory: 2Gi}}
  gen: *small
