"""The store over HTTP, for clients and workers that have only a URL and a key."""
