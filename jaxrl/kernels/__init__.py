"""Native code that is generated from Python: for simulators, and for dense layers."""
