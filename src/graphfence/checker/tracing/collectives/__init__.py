"""The taps on collectives: their launches, waits and futures."""
