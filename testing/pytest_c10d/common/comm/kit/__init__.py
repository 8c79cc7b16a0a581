"""What the communication tests are made of: calls as data, and the means to make and judge them."""
