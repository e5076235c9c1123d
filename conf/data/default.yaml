path: null
subset: null
split: train
max_rows: null
held_out_fraction: 0.08
max_held_out: 256
