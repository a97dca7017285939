"""Models that answer a text with a vector: their settings, their last stages and their runner."""
