# Argo CD does not read the conditions that Flux and Helm do. Merge this into its settings:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file argocd-health.yaml
data:
  resource.customizations: |
    "kube-pbs.io/*":
      health.lua: |
        local status = obj.status or {}
        local health = {status = "Progressing", message = "waiting for the operator"}
        if status.observedGeneration ~= obj.metadata.generation then
          return health
        end
        for _, condition in ipairs(status.conditions or {}) do
          health.message = condition.message or condition.reason
          if condition.status == "True" and condition.type == "Ready" then
            health.status = "Healthy"
          elseif condition.status == "True" and condition.type == "Stalled" then
            health.status = "Degraded"
          end
        end
        return health
