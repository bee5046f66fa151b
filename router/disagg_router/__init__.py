"""The OpenAI-compatible front door: prompts in, text out, and the paired legs between."""
