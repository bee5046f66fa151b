"""`disagg bench` sends load to any OpenAI server, and reports latency and throughput."""
