apiVersion: v2
name: disagg
description: The operator that serves language models with prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
