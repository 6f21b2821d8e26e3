"""Plain data: records, journal entries, policies, the codec and errors."""
