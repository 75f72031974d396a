apiVersion: v2
name: conclave
description: Serves a mixture-of-experts language model on one node or many
type: application
# Both repeat the version in CMakeLists.txt, and a test fails if they differ.
version: 0.1.0
appVersion: 0.1.0
# For a disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
