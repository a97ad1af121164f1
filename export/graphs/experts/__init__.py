"""Lowerings of routed experts: for providers that can branch, and for those that cannot."""
