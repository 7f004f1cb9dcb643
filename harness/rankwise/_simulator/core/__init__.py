"""What does not depend on the build of torch: kernels, what a device says of itself, and gaps."""
