"""The stages of a build. Each holds one layer of the model in memory at a time."""
