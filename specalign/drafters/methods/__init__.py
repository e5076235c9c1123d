"""Holds one folder for each speculative decoding method. `registry.py` finds them by name.

A folder needs only `settings.py` and `method.py`. The ones here share this layout:

    method.py          how the method works, and its `Method` subclass: start here
    settings.py        its section of the config
    config.py          the drafter's stored config
    model.py           the nn.Module
    initialisation.py  the weights that training starts from
    loss.py            the training loss
    memory.py          the memory estimate
    proposer.py        drafting in specalign's decoder
    published.py       reading other trainers' drafters
    serving.py         which engines run the drafter, and the layouts that they need
"""
