# Put before both repositories, such as example.com/team.
registry: ""

# The operator's and the routers' image.
image:
  repository: disagg
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent

# The workers' image, for a deployment with no spec.image.
workerImage:
  repository: disagg-worker
  tag: "" # the chart's appVersion

# For all pods, such as [{name: pull}]. Each namespace with a deployment needs its own copy of the Secret.
imagePullSecrets: []

# Where a deployment with no spec.device runs: cuda or cpu.
device: cuda

# true leaves the pods' user and group to the cluster, as OpenShift requires. Otherwise they are 65532.
clusterAssignsUser: false

# The one namespace to watch, with a Role there. Empty: all, with a ClusterRole.
watchNamespace: ""

crd:
  # false if crds/ is applied some other way. Uninstalling the chart keeps the CRD either way.
  install: true

# The operator's pod.
nodeSelector: {}
tolerations: []
resources:
  requests: {cpu: 50m, memory: 160Mi}
  limits: {memory: 512Mi}

# Every deployment's pods, unless its podTemplate says otherwise.
routers:
  nodeSelector: {}
  tolerations: []
workers:
  nodeSelector: {}
  tolerations: []

monitoring:
  # PodMonitors, alert rules and a ConfigMap with the Grafana dashboard. It needs the Prometheus operator.
  enabled: false
  # Those by which your Prometheus selects monitors and rules, such as {release: kube-prometheus-stack}.
  labels: {}
