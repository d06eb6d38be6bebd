apiVersion: v2
name: accelsmoke
description: Keeps a condition, and if asked a taint, on each accelerator node, and checks every node each night.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
