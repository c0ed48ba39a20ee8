# Three secured nodes, on Kubernetes 1.28 or later. docs/deploy.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tenure

resources:
  - namespace.yaml
  - service.yaml
  - stateful-set.yaml
  - disruption-budget.yaml

# Where you have pushed the image.
images:
  - name: tenure
    newName: registry.example.com/tenure
    newTag: 0.1.0

# The authority's key stays out of the cluster.
secretGenerator:
  - name: tenure-nodes
    files:
      - tenure-cluster/ca.crt
      - tenure-cluster/identities.toml
      - node-1.toml=tenure-cluster/node-1/tenure.toml
      - node-1.crt=tenure-cluster/node-1/node.crt
      - node-1.key=tenure-cluster/node-1/node.key
      - node-2.toml=tenure-cluster/node-2/tenure.toml
      - node-2.crt=tenure-cluster/node-2/node.crt
      - node-2.key=tenure-cluster/node-2/node.key
      - node-3.toml=tenure-cluster/node-3/tenure.toml
      - node-3.crt=tenure-cluster/node-3/node.crt
      - node-3.key=tenure-cluster/node-3/node.key

# Nodes read new certificates and identities as they run. A new name would restart them for nothing.
generatorOptions:
  disableNameSuffixHash: true
