"""The store on SQL: each transaction once, and a small dialect per database."""
