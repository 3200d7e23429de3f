apiVersion: v2
name: kubeveil
description: A caching, filtering proxy for kube-apiserver
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
