"""Random numbers that belong to an example, or to a step, and never to a rank or a pass.

A *site* is a place in the code that draws, named by the module that it runs in. A draw's *key* is a hash of the seed,
the step, the example, the site, how often the example has come by there, and each element's coordinates within the
example. Which dimension of a draw holds the rows is learnt by a *survey*, and kept in a pass's `Traits`.

keys.py       the hash, and dropout from it, which keeps no mask
attention.py  that dropout within attention
functions.py  torch's random functions, written with keys
draws.py      gives each draw of a pass its key, and notes what it did not foresee
survey.py     learns the traits from the draws of two passes
"""
