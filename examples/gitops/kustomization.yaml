# Queues, nodes and server settings, kept in Git. Install the chart with
# --set server=null,queues.batch=null so that it leaves them to this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - queues.yaml
  - nodes.yaml
