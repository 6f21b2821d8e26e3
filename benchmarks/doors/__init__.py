"""Each feature through each interface, on each database, at one size and at ten times that."""
