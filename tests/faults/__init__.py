"""Real workers on real brokers, under faults. docs/guarantees.md says what is checked."""
