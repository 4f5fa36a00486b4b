"""Plans `sparse_mla_attention`: `portable` and `hopper` are the planners of the two families."""
