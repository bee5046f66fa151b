# A model that needs a hub token, served to clients that need an API key.
#
#   kubectl create secret generic hub --from-literal=token="$HF_TOKEN"
#   kubectl create secret generic api-keys --from-literal=keys="$(openssl rand -hex 24)"
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: llama}
spec:
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
    maxLength: 32768
    tokenSecretRef: {name: hub, key: token}
  router:
    apiKeySecretRef: {name: api-keys, key: keys}
