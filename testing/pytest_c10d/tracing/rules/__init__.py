"""In a rank: notes what NCCL's rules need to know, and checks those that one rank can."""
