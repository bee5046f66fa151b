"""The front process: HTTP, legs, leases and health. It never imports torch."""
