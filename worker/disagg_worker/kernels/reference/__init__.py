"""The back end in plain torch. The others are tested against it, and it serves where they cannot."""
