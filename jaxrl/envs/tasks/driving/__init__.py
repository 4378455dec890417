"""A car that finds its way among boxes, from depth cameras, a map and odometry."""
