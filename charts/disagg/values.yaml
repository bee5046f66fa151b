# The operator's and the routers' image.
image:
  repository: disagg
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent

# The workers' image, for a deployment with no spec.image.
workerImage:
  repository: disagg-worker
  tag: "" # the chart's appVersion

# Where a deployment with no spec.device runs: cuda or cpu.
device: cuda

# The one namespace to watch, with a Role there. Empty: all, with a ClusterRole.
watchNamespace: ""

crd:
  # false if crds/ is applied some other way. Uninstalling the chart keeps the CRD either way.
  install: true

resources:
  requests: {cpu: 50m, memory: 160Mi}
  limits: {memory: 512Mi}
