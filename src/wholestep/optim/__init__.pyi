from ._averaging import accumulate as accumulate, average_params as average_params, averaged_params as averaged_params
from ._chain import chain as chain
from ._core import (
    GradientTransformation as GradientTransformation,
    Optimizer as Optimizer,
    apply_updates as apply_updates,
)
from ._lazy import lazy_adam as lazy_adam
from ._lbfgs import lbfgs as lbfgs, value_and_grad_from_state as value_and_grad_from_state
from ._limits import (
    add_decayed_weights as add_decayed_weights,
    clamp_params as clamp_params,
    clip as clip,
    clip_by_global_norm as clip_by_global_norm,
)
from ._muon import muon as muon
from ._norms import global_norm as global_norm
from ._partition import partition as partition
from ._rate import (
    learning_rate as learning_rate,
    scale_by_learning_rate as scale_by_learning_rate,
    with_learning_rate as with_learning_rate,
)
from ._rules import (
    adadelta as adadelta,
    adagrad as adagrad,
    adam as adam,
    adamw as adamw,
    lion as lion,
    rmsprop as rmsprop,
    sgd as sgd,
)
from ._schedules import (
    Schedule as Schedule,
    by_epoch as by_epoch,
    constant_schedule as constant_schedule,
    cosine_decay_schedule as cosine_decay_schedule,
    cosine_onecycle_schedule as cosine_onecycle_schedule,
    exponential_decay as exponential_decay,
    join_schedules as join_schedules,
    linear_schedule as linear_schedule,
    piecewise_constant_schedule as piecewise_constant_schedule,
    step_decay as step_decay,
    warmup_constant_schedule as warmup_constant_schedule,
    warmup_cosine_decay_schedule as warmup_cosine_decay_schedule,
)
