max_new_tokens: 256
temperature: 0.0
top_k: null
top_p: null
batch_size: null
server:
  url: null
  model: null
  concurrency: 32
  retries: 6
  backoff_seconds: 1.0
  timeout_seconds: 600
  max_failed_rows: 0
  allow_text: false
