"""What several `array` operators use."""
