"""The words in which a job stores what its search for a NaN has found. They are fixed."""

# Causes.
MADE = "made"  # it was computed from finite values
DATA = "data"  # it was seen in a loader's batch, or in a model's input
WEIGHTS = "weights"  # it was in a parameter or a buffer from the start
COLLECTIVE = "collective"
UNWRITTEN = "uninitialized"
CONSTANT = "constant"  # the job wrote it as a Python number
UNSEEN = "unseen"  # no operator made it
OWN_CODE = "own code"  # the same, inside a module that was given and holds only finite values

# The values of `fate` in the table `nan_origins`.
NOTED = "noted"  # a footnote, unless a later row says more
IN_BATCH = "in a batch"  # it left a data worker
REPORTED = "reported"  # the table `findings` has it too

# The things that matter. One stands for the operator where the value first showed in it.
LOSS, GRADIENTS, OUTPUT = "loss", "gradients", "model's output"
PARAMETERS, BUFFERS, STATE = "weights", "buffers", "optimizer's state"
SINKS = (LOSS, GRADIENTS, OUTPUT, PARAMETERS, BUFFERS, STATE)
IN_BACKWARD, IN_INPUT = "backward", "input"  # these stand for the operator too
LOADER = "DataLoader"  # and this, for data that has met no operator which spreads it

# The values of the fact NAN_CHECKED are SINKS, and these.
BEGUN, OPERATORS, MODULES = "begun", "operators", "modules"
