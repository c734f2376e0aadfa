"""Front ends in processes of their own, which hand tensors to the core in shared memory."""
