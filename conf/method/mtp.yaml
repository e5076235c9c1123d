learning_rate: 1.0e-4
epochs: 2
loss: kl
model: null
unroll_steps: 3
decay: 0.6
train_experts: false
