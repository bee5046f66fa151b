# Scales the roles of examples/smol.yaml, whose replicas are unset, on what the chart's PodMonitors collect.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: smol-ctx}
spec:
  scaleTargetRef: {name: smol-ctx}
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(disagg_worker_queued_prefill_tokens{namespace="default", deployment="smol", component="ctx"}[1m]))
        threshold: "8192" # for each replica
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: smol-gen}
spec:
  scaleTargetRef: {name: smol-gen}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(disagg_worker_decode_load{namespace="default", deployment="smol", component="gen"}[1m]))
        threshold: "0.7" # for each replica
