"""This package writes the CRD, the JSON Schema and the field reference from the spec."""
