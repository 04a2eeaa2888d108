"""What the functions share: row statistics, labels, derivative rules, sharding and chunks."""
