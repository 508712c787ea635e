# gradleak fit --config configs/healthy.yaml
seed_everything: 0
model:
  class_path: examples.digits.NormalisedMlp
data:
  class_path: examples.digits.Digits
trainer:
  max_epochs: 5
  devices: 1
  log_every_n_steps: 10
  callbacks:
    - class_path: gradleak.LeakMonitor
      init_args:
        on_leak: stop
        max_growth: 2 GiB
