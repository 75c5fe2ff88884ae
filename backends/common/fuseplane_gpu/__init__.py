"""What the GPU backends share. Their kernels are declared here and planned with; none has a body yet."""
