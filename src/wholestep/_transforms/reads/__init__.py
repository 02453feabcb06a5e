"""Finding what a function read while it was traced, and noticing when any of that has changed.

| File | Job |
|---|---|
| `observer` | Sees which code runs during a trace |
| `ownership` | Tells the user's code from that of libraries |
| `uses` | Reads from bytecode what a piece of code does with each of its variables |
| `walk` | Follows those uses through the objects that exist, to the locations that they reach |
| `objects` | Looks inside an object without running its code |
| `watch` | Checks before each call that those locations hold what they held |
| `substitutes` | Puts stand-ins in the locations that keep changing, so that those become inputs |
| `leaks` | Replaces the stand-ins that the function has stored in the user's data |
| `draws` | Refuses a trace that drew from a random number generator with hidden state |
"""
