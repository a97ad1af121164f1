"""Tool calls: the forms in which models write them, and the schemas that their arguments must fit."""
