"""Whether a test can run here, decided before any rank starts."""
