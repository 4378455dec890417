"""Where a run's metrics go while it trains."""
