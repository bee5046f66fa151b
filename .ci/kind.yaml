# Three nodes beside the control plane, as .ci/cluster.sh has. They share the folder of the tests' models.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
    extraMounts: [{hostPath: /tmp/disagg-e2e-models, containerPath: /tmp/disagg-e2e-models}]
  - role: worker
    extraMounts: [{hostPath: /tmp/disagg-e2e-models, containerPath: /tmp/disagg-e2e-models}]
  - role: worker
    extraMounts: [{hostPath: /tmp/disagg-e2e-models, containerPath: /tmp/disagg-e2e-models}]
