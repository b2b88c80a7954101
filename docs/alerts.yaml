# Alert rules for Prometheus. They take it that it scrapes port 7480 of each host and the --health port of each server.
groups:
  - name: billet-hosts
    rules:
      - alert: BilletHostBroken
        expr: billet_step_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails the step {{ $labels.step }}; run `billet doctor`."
      - alert: BilletServiceRestarting
        expr: increase(billet_service_restarts_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} keeps ending on {{ $labels.instance }}; see `billet logs`."
      - alert: BilletCertificateExpiring
        # A client certificate is renewed at least two and a half days before it ends.
        expr: billet_certificate_expiry_timestamp_seconds - time() < 36 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.usage }} certificate of {{ $labels.instance }} is not renewed; is `billet serve` up?"
      - alert: BilletDataFilling
        expr: billet_data_free_bytes / billet_data_size_bytes < 0.12
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "DATA of {{ $labels.instance }} is nearly full, and kubelet will soon evict pods."
      - alert: BilletDiskWorn
        expr: billet_disk_wear_ratio > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.disk }} of {{ $labels.instance }} is near the end of its rated writes."
  - name: billet-server
    rules:
      - alert: BilletServerDown
        expr: absent(billet_leader == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No `billet serve` leads. Hosts' certificates are not renewed while none runs."
      - alert: BilletHostsAway
        expr: max(billet_hosts{state="approved"}) - sum(billet_hosts_connected) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts do not call `billet serve`; see `billet host list -l problem`."
      - alert: BilletRolloutStopped
        expr: max(billet_rollout_phase{phase="Stopped"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The rollout has stopped; `billet reconcile` says why."
      - alert: BilletConfigFailed
        expr: max(billet_host_configs{state="failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Hosts refuse or have undone a HostConfig; see `kubectl get hostconfigs -n kops-system`."
