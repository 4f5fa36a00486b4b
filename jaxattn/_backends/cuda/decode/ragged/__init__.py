"""Plans a ragged batch: its schedule on the device, and the steps around its attention kernels."""
