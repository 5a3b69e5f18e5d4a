"""One run on several machines, over ssh or within a SLURM job, which goes on with those that are there.

supervisor.py  decides which hosts work, and what follows when one fails or comes back
connection.py  its end of the line to one host
node.py        the host's end, which starts that node's ranks under torchrun
"""
