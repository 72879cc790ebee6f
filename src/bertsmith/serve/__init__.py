"""HTTP routes and the request queue."""
