# Adds the monitor to any LightningCLI config. It must be the last --config:
#   python train.py fit --config yours.yaml --config configs/monitor.yaml
trainer:
  # The + appends. Without it, this would replace your callbacks.
  callbacks+:
    - class_path: gradleak.LeakMonitor
      init_args:
        on_leak: stop
