# Each cluster is one job, whose name starts with "tenure". The thresholds are starting points.
groups:
  - name: tenure
    rules:
      - alert: TenureNoQuorum
        expr: max by (job) (tenure_has_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no leader, and grants nothing"
          description: "Bring a majority of the nodes back, or mend the network between them."

      - alert: TenureAllNodesDown
        expr: max by (job) (up{job=~"tenure.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node of {{ $labels.job }} can be scraped"
          description: "Try `tenure status`. If that works, check Prometheus' secret and certificate."

      - alert: TenureSplitCluster
        expr: count by (job) (count by (job, cluster_id) (tenure_node_info{cluster_id!=""})) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The nodes of {{ $labels.job }} are in different clusters, which may each grant the same lock"
          description: "Stop the nodes that do not belong, such as those left over from before a recovery."

      - alert: TenureDiskFull
        expr: tenure_in_service == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stepped aside, as its disk is full"
          description: "Free some space, and it returns by itself. Never delete its log files."

      - alert: TenureNodeDown
        expr: up{job=~"tenure.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: "Start it again. If it has lost its disk, start it on an empty directory."

      - alert: TenureMemberUnreachable
        expr: max by (job, member) (tenure_member_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The leader of {{ $labels.job }} does not hear from node {{ $labels.member }}"
          description: "Stop no other node until it is back, or has been removed."

      - alert: TenureNodeNotReady
        expr: tenure_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          description: "`tenure ready HOST:PORT` says why."

      - alert: TenureMemberLagging
        expr: max by (job, member) (tenure_member_lag_entries) > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.member }} of {{ $labels.job }} is far behind its leader"
          description: "Check its disk and its network."

      # A rolling restart changes the leader up to once for each node.
      - alert: TenureLeaderFlapping
        expr: max by (job) (increase(tenure_leader_changes_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps changing its leader"
          description: "Look for slow disks, throttled or busy processors, and lost packets."

      - alert: TenureSlowDisk
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(tenure_sync_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 100 ms for one sync in a hundred"
          description: "Every grant waits for the syncs of a majority. Give the node a faster disk, or one of its own."

      - alert: TenureSlowCommits
        expr: histogram_quantile(0.99, sum by (job, le) (rate(tenure_commit_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} takes over 250 ms for one commit in a hundred"
          description: "If the disks are quick, look at the leader's processor and the network."

      - alert: TenureOverloaded
        expr: sum by (job) (rate(tenure_refusals_total{reason="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is turning requests away"
          description: "The load is too high, or a limit has been reached. The clients' errors say which."

      # A client that exits in good order closes its session.
      - alert: TenureSessionsExpiring
        expr: sum by (job) (increase(tenure_expiries_total{kind="session"}[10m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.job }} are losing their sessions, and their locks with them"
          description: "They crash, stall for longer than their ttl, or cannot reach the cluster."

      - alert: TenureLongQueue
        expr: max by (job) (tenure_longest_queue_waiters) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1,000 claims wait for one key of {{ $labels.job }}"
          description: "The web page names the key and its holder."

      # An election is a lock that is held for long, with waiters. Raise or drop this if you run any.
      - alert: TenureLongHold
        expr: max by (job) (tenure_oldest_hold_seconds) > 3600 and max by (job) (tenure_waiters) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "A claim on {{ $labels.job }} has held for over an hour, and some claims are waiting"
          description: "The web page shows whether they wait for it. `tenure revoke` ends a stuck one."

      - alert: TenureCertificateExpiring
        expr: tenure_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} ends within three weeks"
          description: "Renew it with `tenure issue renewal`. The node needs no restart."
