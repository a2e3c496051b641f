"""The CUDA branches on the null GPU, and the null GPU itself."""
