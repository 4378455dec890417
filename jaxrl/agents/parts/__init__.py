"""What the agents are made of: learners, normalisers, networks and exploration."""
