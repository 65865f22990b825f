"""Places, and which library reaches each. Nothing here knows a `Device`."""
