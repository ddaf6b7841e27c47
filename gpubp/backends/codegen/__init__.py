"""Code generation from Array API functions: one IR, and a renderer for each target."""
