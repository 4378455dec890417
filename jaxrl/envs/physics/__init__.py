"""Code shared by the Brax and Playground adapters: fused steps and domain randomisation."""
