# LEAKS ON PURPOSE: the run is halted within five batches, with exit status 3.
# gradleak fit --config configs/leaky.yaml
seed_everything: 0
model:
  class_path: examples.digits.LeakyMlp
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
