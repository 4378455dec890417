"""Episodes as MP4, GIF or HTML."""
