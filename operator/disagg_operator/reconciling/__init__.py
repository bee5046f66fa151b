"""This package watches the API server, and carries out what rendering and the policy decide."""
