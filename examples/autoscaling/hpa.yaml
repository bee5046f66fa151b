# Scales the roles of examples/smol.yaml, whose replicas are unset. It needs an adapter, such as
# prometheus-adapter, that serves these two metrics of the pods through the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: smol-ctx}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: smol-ctx}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: disagg_worker_queued_prefill_tokens}
        target: {type: AverageValue, averageValue: "8192"}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: smol-gen}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: smol-gen}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: disagg_worker_decode_load}
        target: {type: AverageValue, averageValue: 700m}
