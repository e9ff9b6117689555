"""With `trainer.engines`, this is a complete trainer. It imports nothing from the rest of the package.

recipes/minimal.py puts it together. To follow a row from the dataset to the update, read in this order:

    config.py      `Train` and `Settings`: the hyperparameters, and how to run on this hardware
    task.py        a `Task` gives the model, the rows and the loss
    data.py        which rows each step takes, and how rows become a batch
    batching.py    a step's rows are packed into micro-batches, which are divided among the ranks
    objective.py   a micro-batch goes to the GPU, and through the task's loss under autocast
    loop.py        the loop: forward and backward on each micro-batch, then update, evaluate, log and save
    engine.py      what an engine does in the backward pass and the update; engines/accelerate.py is the simplest
    optimizer.py   the parameter groups and the learning rate
    checkpoint.py  save and load, on any engine and any number of ranks

Look the others up as you need them:

    metrics.py      evaluation, and the means over all ranks that are logged
    group.py        communication between ranks, and raising one rank's error on all of them
    precision.py    dtypes, and layers with 16-bit or 4-bit weights
    activations.py  activation checkpointing and offload
    workers.py      processes that make batches ahead of the step
    content.py      fingerprints of data
    errors.py, terminal.py, secrets.py    messages, with passwords and tokens masked
    utils.py, torch_utils.py              small helpers

Some comments name parts of the full package. `trainer.fit` runs this loop from a recipe file, and its planner chooses
the `Settings`. In a message, plan.KEY means that field of `Settings`, and train.KEY that of `Train`.
hardware.workers is an argument of `Split`, and hardware.timeout_s one of `Group`. train.patience and resume_from exist
only under `trainer.fit`.
"""
