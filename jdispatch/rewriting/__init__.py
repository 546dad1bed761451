"""Routes, patterns and regions: the pass behind `accelerate`, catch-alls and the importers."""
