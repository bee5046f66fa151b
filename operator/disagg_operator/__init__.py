"""The operator turns a DisaggDeployment into its children, watches them, and writes its status."""
