"""Many settings and seeds, trained together and ranked."""
