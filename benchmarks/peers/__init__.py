"""Other libraries doing the same work. Each function is one workload."""
