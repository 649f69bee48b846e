"""Engine process: admitting requests, following their progress, and counting what was reused."""
