"""deltaport beside its peers on a GPU."""
