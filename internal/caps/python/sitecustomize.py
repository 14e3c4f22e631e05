"""Install gpushare's framework caps, then run the job's own sitecustomize.

Every Python in the task runs this file, so it keeps to syntax that 2.7 reads.
"""

import os
import sys

if sys.hexversion >= 0x03080000:
    try:
        import _gpushare

        _gpushare.install()
    except Exception as error:  # noqa: BLE001 - the task must run whatever went wrong
        sys.stderr.write("gpushare: no framework caps: " + repr(error) + "\n")

# Import this name again with this folder off the path. If the job has no such
# module the ImportError goes to site.py, which expects it and says nothing.
_here = os.path.dirname(os.path.abspath(__file__))
_places = [i for i, entry in enumerate(sys.path) if os.path.abspath(entry) == _here]
_self = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing holds
for _place in reversed(_places):
    del sys.path[_place]
try:
    __import__("sitecustomize")
finally:
    # Some launchers build their workers' PYTHONPATH from sys.path.
    for _place in _places:
        sys.path.insert(_place, _here)
