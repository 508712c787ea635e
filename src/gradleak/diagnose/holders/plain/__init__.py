"""Whether a holder of graphs is plain: nothing in the code could ever stop or release it.

This is a list of what is safe, and not of what is bounded. A gap in it only puts a halt off until the budget is spent.
"""
