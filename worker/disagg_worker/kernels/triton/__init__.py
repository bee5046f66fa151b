"""Our Triton kernels. Each has a function that describes its launch, to run or only to compile."""
