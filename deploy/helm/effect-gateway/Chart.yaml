apiVersion: v2
name: effect-gateway
description: "A gateway for agents' tool calls: one effect per key, current authority, receipts."
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
