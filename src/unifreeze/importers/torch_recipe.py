"""A spec as PyTorch's `requires_grad` flags and parameter groups, and the way back."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.backends.torch import Tensor
from unifreeze.errors import SpecError, warn
from unifreeze.importers.spec import Spec
from unifreeze.importers.writing import write_naming
from unifreeze.planning.groups import check_groups
from unifreeze.planning.pieces import Piece, treatment
from unifreeze.planning.plan import Plan, SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.spec.rules import DictLike
from unifreeze.spec.syntax import ALWAYS, TRAIN
from unifreeze.text import quoted

Settings = dict[str, Any]

_NOT_SETTINGS = ("params", "param_names", "name", "lr", "initial_lr", "lr_scale")
# A factor is a quotient of two floats. This many digits of it are real, and 0.1 stays 0.1.
_DIGITS = 14


def param_groups(module: Any, spec: SpecLike, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Set `requires_grad` as `spec` says, and give the parameter groups for a PyTorch optimizer.

    This is PyTorch's counterpart of `optimizer`. PyTorch freezes whole tensors for a whole run, so
    a spec with a slice or a stage is an error. An error leaves the module as it was.

    Examples:
        >>> import torch, unifreeze
        >>> module = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        >>> settings = {"train": {"lr": 0.01}}
        >>> groups = unifreeze.param_groups(module, "train [-2:] decay 0.5", settings)
        >>> [group["lr"] for group in torch.optim.AdamW(groups).param_groups]
        [0.005, 0.01]
        >>> module[0].weight.requires_grad
        False

    Args:
        module: An `nn.Module`, or `dict(module.named_parameters())`.
        spec: What trains.
        settings: For each group, the optimizer's options, such as `lr` and `weight_decay`. Bare
            options mean `{"train": them}`. A group needs an `lr` if the spec has factors for it.

    Returns:
        One dict for each group and rate, with its `params` and options. A tied parameter is in
        one of them, once.
    """
    flat, plan = bind(module, spec, shapes_only=True, takes_lora=True)
    if plan.adapters:
        raise SpecError(
            f"'{flat.view.path(next(iter(plan.adapters)))}' has 'lora', and param_groups adds no "
            "layers to a module. In PyTorch, add the adapters with peft.get_peft_model, and give "
            "param_groups that model and a spec without 'lora', such as 'train **.{lora_A,lora_B}'."
        )
    parameters = _parameters(flat, "param_groups")
    for i, region in enumerate(plan.trained):
        if region is not None and i not in parameters:
            raise SpecError(f"the spec trains '{flat.view.path(i)}', which is no nn.Parameter")
    by_group = _by_group(settings, plan)
    members: dict[tuple[str, float], list[Any]] = defaultdict(list)
    for i, parameter in parameters.items():
        if plan.trained[i] is not None:
            members[_group_and_factor(plan, i)].append(parameter)
    groups = [
        _group(by_group[name], name, factor) | {"params": found}
        for (name, factor), found in members.items()
    ]
    if not groups:
        warn(f"nothing trains under the spec {str(plan.rules)!r}")
    for i, parameter in parameters.items():
        parameter.requires_grad_(plan.trained[i] is not None)
        if not parameter.requires_grad:
            parameter.grad = None  # No optimizer would clear it, and clipping would count it.
    return groups


def from_torch(module: Any, optimizer: Any = None) -> tuple[Spec, dict[str, Settings]]:
    """Read a PyTorch recipe as a spec and settings, which `param_groups` turns back into it.

    Use it to see what a script trains, or with `port` to carry its recipe to a JAX model. A
    parameter trains if it has `requires_grad` and is in the optimizer. Its rate is its group's
    `initial_lr`, or else `lr`, times any `lr_scale`. Groups that differ in nothing but their rates
    become one, with factors of the largest.

    Examples:
        >>> import torch, unifreeze
        >>> layers = {name: torch.nn.Linear(4, 4) for name in ("stem", "body", "head")}
        >>> module = torch.nn.ModuleDict(layers)
        >>> _ = module.stem.requires_grad_(False)
        >>> body = {"params": module.body.parameters(), "lr": 0.001}
        >>> optimizer = torch.optim.SGD([body, {"params": module.head.parameters()}], lr=0.01)
        >>> spec, settings = unifreeze.from_torch(module, optimizer)
        >>> print(spec, "at", settings["train"]["lr"])
        train body lr 0.1; train head at 0.01

    Args:
        module: An `nn.Module`, or `dict(module.named_parameters())`.
        optimizer: A `torch.optim.Optimizer` for it, or its list of groups. Without one, only the
            flags are read.

    Returns:
        `(spec, settings)`. The settings are the optimizer's options for each group of the spec.
        The group with the most parameters is called `train`.
    """
    flat = flatten(module)
    flagged = {i: p for i, p in _parameters(flat, "from_torch").items() if p.requires_grad}
    groups = [{"params": list(flagged.values())}] if optimizer is None else _groups_of(optimizer)
    pieces: list[list[Piece]] = [[] for _ in flat.values]
    settings: dict[str, Settings] = {}
    merged = _merged(_with_leaves(groups, flat, flagged))
    for options, rates in sorted(merged, key=lambda x: -sum(flagged[i].numel() for i in x[1])):
        name = _new_name(options, settings)
        largest = max((rate for rate in rates.values() if rate is not None), default=None)
        settings[name] = options if largest is None else {"lr": largest, **options}
        for i, rate in rates.items():
            factor = float(f"{rate / largest:.{_DIGITS}g}") if rate and largest else 1.0
            pieces[i].append(Piece(Region.all(flat.view.leaves[i].shape), name, rate=factor))
    if left_out := [flat.view.path(i) for i in flagged if not pieces[i]]:
        warn(
            f"the optimizer lacks {quoted(left_out)}, so in spite of requires_grad that does "
            "not train, and the spec freezes it."
        )
    return Spec(write_naming(flat.view, pieces, tolerance=10.0 ** (3 - _DIGITS))), settings


def _parameters(flat: FlatModel, function: str) -> dict[int, Any]:
    """The `nn.Parameter`s, by the position of their leaf. Nothing else may be able to train."""
    found = {}
    for i, (leaf, value) in enumerate(zip(flat.view.leaves, flat.values, strict=True)):
        if isinstance(value, Tensor) and leaf.info.trains:
            found[i] = value.original
        elif leaf.is_ordinary:
            raise SpecError(
                f"{function} takes a PyTorch module or dict(module.named_parameters()), and "
                f"'{flat.view.path(i)}' is no nn.Parameter. A state_dict() has detached tensors, "
                "whose requires_grad is not the module's. For a JAX model, use unifreeze.optimizer."
            )
    if not found:
        raise SpecError(
            f"{function} found no parameters. Pass a PyTorch module, or "
            "dict(module.named_parameters())."
        )
    return found


def _by_group(settings: Any, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
    given = dict(settings.items()) if isinstance(settings, DictLike) else None
    is_nested = {isinstance(options, DictLike) for options in (given or {}).values()}
    if given is None or len(is_nested) > 1:
        raise SpecError(
            "settings has a dict of options for each group, as in {'train': {'lr': 1e-4}}, and "
            f"this is {settings!r:.80}"
        )
    is_bare = not any(is_nested) and (given or TRAIN in plan.groups)
    by_group = {TRAIN: given} if is_bare else {name: dict(x.items()) for name, x in given.items()}
    check_groups(by_group, plan, "entry in settings")
    return by_group


def _group_and_factor(plan: Plan, i: int) -> tuple[str, float]:
    """Of leaf `i`, which trains. Raises if parameter groups cannot say how."""
    path, ways = plan.view.path(i), treatment(plan.pieces[i])
    if stages := [stage for _, stage, _ in ways if stage != ALWAYS]:
        raise SpecError(
            f"'{path}' trains {stages[0].in_words}, but parameter groups have no stages. Call "
            "param_groups with Spec(spec).at(step) at each stage, and give the optimizer the "
            "parameters that are new with add_param_group."
        )
    (name, _, factor), *others = ways
    if others:
        raise SpecError(
            f"the spec cuts '{path}', but requires_grad and parameter groups are for whole "
            "tensors. Select all of it, or make that part an nn.Parameter of its own."
        )
    return name, factor


def _group(options: Mapping[str, Any], name: str, factor: float) -> Settings:
    if factor != 1 and options.get("lr") is None:
        raise SpecError(
            f"the spec multiplies the rate of the group {name!r} by {factor:g}, so its settings "
            "need an 'lr'."
        )
    # Each group gets a rate of its own, since schedulers change one that is a tensor in place.
    rates = {
        key: options[key] * factor for key in ("lr", "initial_lr") if options.get(key) is not None
    }
    return {**options, **rates}


def _groups_of(optimizer: Any) -> list[Mapping[str, Any]]:
    groups = getattr(optimizer, "param_groups", optimizer)
    if not isinstance(groups, (list, tuple)) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple))
        for group in groups
    ):
        raise SpecError(
            "from_torch takes a torch.optim.Optimizer, or a list of groups with a list of 'params' "
            f"each, not {optimizer!r:.80}"
        )
    return list(groups)


def _with_leaves(
    groups: Sequence[Mapping[str, Any]], flat: FlatModel, flagged: Mapping[int, Any]
) -> list[tuple[Mapping[str, Any], list[int]]]:
    """Each group with the leaves that it trains. What no spec can say is an error or a warning."""
    positions = {id(x.original): i for i, x in enumerate(flat.values) if isinstance(x, Tensor)}
    given = [parameter for group in groups for parameter in group["params"]]
    if strangers := [parameter for parameter in given if id(parameter) not in positions]:
        problem = (
            f"{len(strangers):,} of the optimizer's {len(given):,} parameters are not the module's"
        )
        if len(strangers) == len(given):
            raise SpecError(f"{problem}. Pass the very module that it was made for, and no copy.")
        warn(f"{problem}, so the spec leaves them out.")
    members = [
        dict.fromkeys(positions[id(x)] for x in group["params"] if id(x) in positions)
        for group in groups
    ]
    held = Counter(i for leaves in members for i in leaves)
    if twice := [flat.view.path(i) for i, count in held.items() if count > 1]:
        raise SpecError(f"{quoted(twice)} is in several groups. Keep each parameter in one.")
    others = (i for i in held if i not in flagged)
    if buffers := [flat.view.path(i) for i in others if flat.values[i].original.requires_grad]:
        warn(f"the optimizer trains {quoted(buffers)}, but under a spec a buffer never trains.")
    trained = ([i for i in leaves if i in flagged] for leaves in members)
    return list(zip(groups, trained, strict=True))


def _merged(
    groups: Sequence[tuple[Mapping[str, Any], list[int]]],
) -> list[tuple[Settings, dict[int, float | None]]]:
    """The distinct options, each with the rates of the leaves that train under them."""
    merged: dict[str, tuple[Settings, dict[int, float | None]]] = {}
    for group, leaves in groups:
        options = {key: value for key, value in sorted(group.items()) if key not in _NOT_SETTINGS}
        rate = group.get("initial_lr", group.get("lr"))
        rate = None if rate is None else float(rate) * float(group.get("lr_scale", 1))
        # No factor makes a rate of zero, or of none, out of another.
        key = repr((_comparable(options), rate is None, rate == 0))
        for i in leaves:
            merged.setdefault(key, (options, {}))[1][i] = rate
    return list(merged.values())


def _comparable(value: Any) -> Any:
    """`value` in a form whose text is the same for `0` and `0.0`, and for lists and tuples."""
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_comparable, value))
    value = value.tolist() if hasattr(value, "tolist") else value
    return float(value) if isinstance(value, int) else value


def _new_name(options: Settings, earlier: Mapping[str, Settings]) -> str:
    if not earlier:
        return TRAIN
    decays = bool(options.get("weight_decay"))
    name = "with_decay" if decays else "no_decay"
    tells_apart = decays != bool(earlier[TRAIN].get("weight_decay")) and name not in earlier
    return name if tells_apart else f"group_{len(earlier) + 1}"
