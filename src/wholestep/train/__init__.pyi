from ._callbacks import (
    Callback as Callback,
    EarlyStopping as EarlyStopping,
    Evaluation as Evaluation,
    ReduceLROnPlateau as ReduceLROnPlateau,
)
from ._checkpoints import Checkpoints as Checkpoints, ResumePoint as ResumePoint
from ._feed import OutOfDataError as OutOfDataError
from ._folder import CheckpointInfo as CheckpointInfo
from ._loop import Loop as Loop
from ._progress import Progress as Progress
from ._state import TrainState as TrainState
from ._trainer import Trainer as Trainer
