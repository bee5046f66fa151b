"""Turns a DisaggDeployment into its children, watches them, and writes its status."""
