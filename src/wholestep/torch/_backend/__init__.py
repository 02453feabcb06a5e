"""The back end for `torch.compile`.

Dynamo hands over a graph of PyTorch calls, and guards all that the graph read. `rehearsal` records the graph and its
backward pass, on copies of the inputs. `building` translates both as one program, `halves` cuts that in two, and
`running` joins the halves to PyTorch's autograd. `graphs` decides which calls are compiled.
"""
