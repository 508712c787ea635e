"""Memory that each `fit` or `train` of one process leaves behind, as in a sweep."""
