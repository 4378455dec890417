"""Many runs together: sweeps, benchmarks, and their comparison."""
