learning_rate: 1.0e-3
epochs: 1
loss: kl
rank: 16
alpha: 32
modules: [all-linear]
on_policy_fraction: 0.0
