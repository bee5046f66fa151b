"""OpenAI's API: what clients send, and what they get back."""
