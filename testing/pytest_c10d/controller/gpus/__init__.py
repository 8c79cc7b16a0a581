"""Which devices a test gets, and keeping other runs off them."""
