"""What the conformance suite finds wrong with gloo. docs/known-defects.md lists them."""
