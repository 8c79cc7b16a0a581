"""Records in a rank what NCCL's rules need, and checks the rules that one rank can check alone."""
