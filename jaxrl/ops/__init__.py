"""Pure maths on arrays and pytrees."""
