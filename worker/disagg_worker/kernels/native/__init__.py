"""The CPU back end: our own vector code in csrc/, which is compiled on first use."""
