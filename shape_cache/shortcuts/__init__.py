"""A binding, written out as Python that looks at the live block and its arguments, with no twin and no frame.

It is made from a call that the long way has served, and takes only calls that are like that one in all that the long
way looked at. So it decides nothing: whatever it turns away goes the long way. It holds no module and no weight, and
so serves every block of the region, in every load of the model.
"""

from .writing import Shortcut, write_shortcut

__all__ = ["Shortcut", "write_shortcut"]
