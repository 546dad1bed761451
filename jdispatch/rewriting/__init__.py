"""Routes, patterns and regions: the pass behind `accelerate`, catch-alls and the importers."""

from jdispatch.primitive import carrier
from jdispatch.rewriting import levels

carrier.rewriting = levels
