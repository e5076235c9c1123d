learning_rate: 3.0e-3
epochs: 3
loss: kl
num_heads: 4
num_layers: 1
own_projections: false
vocab_size: 16384
decay: 0.8
