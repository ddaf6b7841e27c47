"""The network's mathematics, written against the Array API. See docs/mathematics.md."""
