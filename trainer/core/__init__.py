"""A whole trainer, together with `trainer.engines`. It imports nothing else of the package.

recipes/minimal.py puts it together. To follow a row from the data set to the update, read in this order:

    config.py      `Train` and `Settings`: the hyperparameters, and how to run on this hardware
    task.py        a `Task` gives the model, the rows and the loss
    data.py        which rows each step takes, and how rows become a batch
    batching.py    a step's rows are shared among the ranks, and packed into micro-batches
    objective.py   a micro-batch goes to the device, and through the task's loss under autocast
    loop.py        the loop: forward and backward on each micro-batch, then update, evaluate, log and save
    engine.py      what an engine does in the backward pass and in the update
    optimizer.py   the parameter groups and the learning rate
    checkpoint.py  save and load, on any engine and any number of ranks

Look the others up as you need them:

    group.py        the ranks, and errors that reach all of them
    precision.py    dtypes, and layers with 16-bit or 4-bit weights
    activations.py  activation checkpointing and offload
    streams.py      data with no length, and a DataLoader's sampler
    workers.py      processes that make batches ahead of the step
    scores.py       metrics that are not sums, such as F1
    content.py      fingerprints of data
    errors.py, terminal.py, secrets.py    messages, with passwords and tokens masked
    compat.py, utils.py, torch_utils.py   the libraries' private names, and small helpers
"""
