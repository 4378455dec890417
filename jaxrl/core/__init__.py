"""Types, spaces, settings and errors that every other layer shares."""
