# For `promtool test rules`.
rule_files: [../charts/disagg/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'disagg_requests_total{deployment="broken",outcome="completed"}', values: 0+90x20}
      - {series: 'disagg_requests_total{deployment="broken",outcome="gen_failed"}', values: 0+10x20}
      - {series: 'disagg_requests_total{deployment="misused",outcome="invalid_request"}', values: 0+10x20}
      - {series: 'disagg_deployment_phase{deployment="broken",phase="Failed"}', values: 0 0 1x18}
    alert_rule_test:
      - eval_time: 15m
        alertname: DisaggRequestsFailing
        exp_alerts:
          - exp_labels: {deployment: broken, severity: critical}
            exp_annotations: {summary: More than 1% of the requests to broken fail.}
      - {eval_time: 1m, alertname: DisaggDeploymentFailed, exp_alerts: []}
      - eval_time: 3m
        alertname: DisaggDeploymentFailed
        exp_alerts:
          - exp_labels: {deployment: broken, phase: Failed, severity: critical}
            exp_annotations: {summary: broken has failed. `kubectl describe disagg` says why.}
