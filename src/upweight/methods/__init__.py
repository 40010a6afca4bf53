"""Training methods: where each one's groups come from, and which loss applies."""
