learning_rate: 1.0e-3
epochs: 1
rank: 16
alpha: 32
modules: [all-linear]
