"""Moving lists of dense arrays. Nothing here knows a container."""
