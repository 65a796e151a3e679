apiVersion: v2
name: outgate
description: "The only way out of an AI agent's pod: policy, secrets, approvals and records"
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
