"""`disagg bench`: synthetic load against any OpenAI server, and a report."""
