-- Argo CD's health check for a DisaggDeployment. docs/gitops.md says where it goes.
local status = obj.status or {}
local types = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
if status.observedGeneration == obj.metadata.generation then
  for _, condition in ipairs(status.conditions or {}) do
    if condition.status == "True" and types[condition.type] then
      local reason = condition.type == "Ready" and "" or (condition.reason .. ": ")
      return {status = types[condition.type], message = reason .. condition.message}
    end
  end
end
return {status = "Progressing", message = "The operator has not seen this spec yet."}
