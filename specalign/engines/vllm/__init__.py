"""vLLM: as an engine that serves an export, and as the server that runs the target for `target.engine=vllm`."""
