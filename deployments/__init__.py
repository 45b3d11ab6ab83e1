"""The deployments that `qkflow serve` applies."""
