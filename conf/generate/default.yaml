max_new_tokens: 256
temperature: 0.0
top_k: null
top_p: null
batch_size: 32
