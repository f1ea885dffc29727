"""What the Hopper and mma.sync backends share: launches the kernels in kernels/attention/tiled/."""
