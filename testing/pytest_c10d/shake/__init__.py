"""Plans the variations under which a test is rerun, and applies a variation in a rank.

The variations imitate what varies on a cluster: the timing of ranks and threads, clocks and seeds.
"""
