"""What the memory broker does beyond the contract."""
