"""Running a bundle under torchrun, with a process for each stage and tensor-parallel rank.

Rank 0 runs the user's program, and so is the only one that schedules and samples. The others do what it asks. A *lane*
is one tensor-parallel rank of every stage, in order. A request passes down each lane, and every rank applies it to
its own graph and state. The lanes meet only in their graphs' collectives.

All of it travels by torch.distributed: gloo for what is on the host, and NCCL for what is on a GPU.
"""
