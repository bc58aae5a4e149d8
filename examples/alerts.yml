# Prometheus's rules for the output of `mem-leak -f prometheus`. docs/fleet.md says how to use them.
groups:
  - name: memtap
    rules:
      # A cache that is full or a sawtooth has a level floor, and a leak's floor rises in every hour.
      - record: memtap:function_floor_bytes
        expr: min_over_time(memtap_function_outstanding_bytes[1h])
      - alert: MemtapSteadyGrowth
        expr: >
          memtap:function_floor_bytes - memtap:function_floor_bytes offset 1h > 1048576
          and memtap:function_floor_bytes offset 1h - memtap:function_floor_bytes offset 2h > 1048576
          and memtap:function_floor_bytes offset 2h - memtap:function_floor_bytes offset 3h > 1048576
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.function }} in {{ $labels.target }} keeps {{ $value | humanize1024 }}B more each hour"
      - alert: MemtapIsLosingEvents
        expr: increase(memtap_lost_events_total[1h]) > 1000
        labels:
          severity: info
        annotations:
          summary: "The figures for {{ $labels.target }} are off; the tool's log names the option to raise"
      - alert: MemtapHasStopped
        expr: memtap_running == 1 and time() - memtap_report_timestamp_seconds > 3600
        labels:
          severity: info
        annotations:
          summary: "The figures for {{ $labels.target }} are over an hour old"
