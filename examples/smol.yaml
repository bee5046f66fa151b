apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: smol}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
