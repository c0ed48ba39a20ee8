# promtool test rules alerts.test.yml
#
# Each test names every alert that fires at a time, so it also shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: a healthy cluster, through a rolling restart
    interval: 1m
    input_series:
      - {series: 'up{job="tenure", instance="a"}', values: 1x9 0 1x20}
      - {series: 'up{job="tenure", instance="b"}', values: 1x30}
      - {series: 'up{job="other", instance="x"}', values: 0x30}
      - {series: 'tenure_node_info{job="tenure", instance="a", cluster_id="c1"}', values: 1x30}
      - {series: 'tenure_node_info{job="tenure", instance="b", cluster_id="c1"}', values: 1x30}
      - {series: 'tenure_node_info{job="tenure", instance="new", cluster_id=""}', values: 1x30}
      - {series: 'tenure_node_info{job="tenure-eu", instance="e", cluster_id="c2"}', values: 1x30}
      - {series: 'tenure_has_leader{job="tenure", instance="a"}', values: 1x9 0 0 1x19}
      - {series: 'tenure_has_leader{job="tenure", instance="b"}', values: 1x30}
      - {series: 'tenure_in_service{job="tenure", instance="a"}', values: 1x9 0 1x20}
      - {series: 'tenure_ready{job="tenure", instance="a"}', values: 1x9 0 0 1x19}
      - {series: 'tenure_member_up{job="tenure", instance="b", member="1"}', values: 1x9 0 1x20}
      - {series: 'tenure_member_lag_entries{job="tenure", instance="b", member="1"}', values: 2x9 50000 2x20}
      - {series: 'tenure_leader_changes_total{job="tenure", instance="a"}', values: 7x9 0 1 2 2x17}
      - {series: 'tenure_leader_changes_total{job="tenure", instance="b"}', values: 7x9 8 9 10 10x17}
      - {series: 'tenure_sync_seconds_bucket{job="tenure", instance="a", le="0.008192"}', values: 0+995x30}
      - {series: 'tenure_sync_seconds_bucket{job="tenure", instance="a", le="1.048576"}', values: 0+1000x30}
      - {series: 'tenure_sync_seconds_bucket{job="tenure", instance="a", le="+Inf"}', values: 0+1000x30}
      - {series: 'tenure_commit_seconds_bucket{job="tenure", instance="b", le="0.131072"}', values: 0+1000x30}
      - {series: 'tenure_commit_seconds_bucket{job="tenure", instance="b", le="+Inf"}', values: 0+1000x30}
      - {series: 'tenure_refusals_total{job="tenure", instance="b", reason="blocked"}', values: 0+500x30}
      - {series: 'tenure_refusals_total{job="tenure", instance="b", reason="overloaded"}', values: 0x9 40x20}
      - {series: 'tenure_expiries_total{job="tenure", instance="b", kind="claim"}', values: 0+50x30}
      - {series: 'tenure_expiries_total{job="tenure", instance="b", kind="session"}', values: 0x9 3x20}
      - {series: 'tenure_longest_queue_waiters{job="tenure", instance="b"}', values: 0x30}
      - {series: 'tenure_oldest_hold_seconds{job="tenure", instance="b"}', values: 90000+60x30}
      - {series: 'tenure_waiters{job="tenure", instance="b"}', values: 0x30}
      - {series: 'tenure_certificate_expiry_timestamp_seconds{job="tenure", instance="a"}', values: 31536000x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 30m, exp_samples: []}

  - name: one node is lost, and then the quorum
    interval: 1m
    input_series:
      - {series: 'up{job="tenure", instance="a"}', values: 1x20}
      - {series: 'up{job="tenure", instance="c"}', values: 0x20}
      - {series: 'tenure_member_up{job="tenure", instance="a", member="3"}', values: 0x4 stale}
      - {series: 'tenure_has_leader{job="tenure", instance="a"}', values: 1x4 0x15}
      - {series: 'tenure_ready{job="tenure", instance="a"}', values: 1x4 0x15}
      - {series: 'tenure_has_leader{job="tenure-eu", instance="e"}', values: 1x20}
    promql_expr_test:
      - expr: &firing sum without (alertstate, job) (ALERTS{alertstate="firing", job="tenure"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="TenureNodeDown", instance="c", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureMemberUnreachable", member="3", severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="TenureNodeDown", instance="c", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureNodeNotReady", instance="a", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureNoQuorum", severity="critical"}', value: 1}
    alert_rule_test:
      - alertname: TenureNoQuorum
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: tenure, severity: critical}
            exp_annotations:
              summary: tenure has no leader, and grants nothing
              description: Bring a majority of the nodes back, or mend the network between them.

  - name: no node answers
    interval: 1m
    input_series:
      - {series: 'up{job="tenure", instance="a"}', values: 0x5}
      - {series: 'up{job="tenure", instance="b"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 90s
        exp_samples:
          - {labels: '{alertname="TenureAllNodesDown", severity="critical"}', value: 1}

  - name: a node is left over from before a recovery
    interval: 1m
    input_series:
      - {series: 'tenure_node_info{job="tenure", instance="a", cluster_id="c1"}', values: 1x5}
      - {series: 'tenure_node_info{job="tenure", instance="b", cluster_id="c2"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="TenureSplitCluster", severity="critical"}', value: 1}

  - name: disks are slow or full
    interval: 1m
    input_series:
      - {series: 'tenure_in_service{job="tenure", instance="c"}', values: 0x20}
      - {series: 'tenure_sync_seconds_bucket{job="tenure", instance="a", le="0.131072"}', values: 0+950x20}
      - {series: 'tenure_sync_seconds_bucket{job="tenure", instance="a", le="+Inf"}', values: 0+1000x20}
      - {series: 'tenure_commit_seconds_bucket{job="tenure", instance="a", le="0.262144"}', values: 0+950x20}
      - {series: 'tenure_commit_seconds_bucket{job="tenure", instance="a", le="+Inf"}', values: 0+1000x20}
      - {series: 'tenure_member_lag_entries{job="tenure", instance="a", member="3"}', values: 0+2000x20}
      - {series: 'tenure_leader_changes_total{job="tenure", instance="a"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TenureDiskFull", instance="c", severity="critical"}', value: 1}
          - {labels: '{alertname="TenureSlowDisk", instance="a", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureSlowCommits", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureMemberLagging", member="3", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureLeaderFlapping", severity="warning"}', value: 1}

  - name: clients are in trouble
    interval: 1m
    input_series:
      - {series: 'tenure_refusals_total{job="tenure", instance="a", reason="overloaded"}', values: 0+10x20}
      - {series: 'tenure_expiries_total{job="tenure", instance="a", kind="session"}', values: 0+2x20}
      - {series: 'tenure_longest_queue_waiters{job="tenure", instance="a"}', values: 1500x20}
      - {series: 'tenure_waiters{job="tenure", instance="a"}', values: 1500x20}
      - {series: 'tenure_oldest_hold_seconds{job="tenure", instance="a"}', values: 3500+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TenureOverloaded", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureSessionsExpiring", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureLongQueue", severity="warning"}', value: 1}
          - {labels: '{alertname="TenureLongHold", severity="info"}', value: 1}

  - name: a certificate has three weeks and five minutes left
    interval: 1m
    input_series:
      - {series: 'tenure_certificate_expiry_timestamp_seconds{job="tenure", instance="a"}', values: 1814700x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TenureCertificateExpiring", instance="a", severity="warning"}', value: 1}
