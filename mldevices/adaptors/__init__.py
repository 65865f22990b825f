"""How: the walk, the dtype policy, and one mover for each array library."""
