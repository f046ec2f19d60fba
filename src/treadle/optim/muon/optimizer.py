"""`treadle.Muon`: a torch optimizer for plain tensors and DTensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from treadle.kernels import symmetric
from treadle.optim.adamw import adamw_step, decays, is_fused, new_step_counts
from treadle.optim.muon import roles
from treadle.optim.muon.blocks import MatrixBlocks
from treadle.optim.muon.clip import QKClip
from treadle.optim.muon.iteration import NewtonSchulz
from treadle.optim.muon.placements import boxes_of, device_of, group_of, local, own_box
from treadle.optim.muon.plan import Matrix
from treadle.optim.muon.step import LocalParam, ShardedMuon
from treadle.parallel.devices import compute_dtype


class Muon(torch.optim.Optimizer):
    """Muon for a model's projections and experts, and AdamW for its other weights, at one learning rate.

    `params` is a module, or anything that torch's optimizers take. A module's weights are assigned to Muon or AdamW by
    the kind of layer that owns them. Otherwise every weight gets Muon, except in groups with `muon: False`.
    `docs/muon.md` explains each argument.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        coefficients: str | Sequence[Sequence[float]] = "tuned",
        dtype: torch.dtype | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        split_fused: bool = True,
        qk_clip: float | None = None,
        gram: bool = True,
        kernel: str = "auto",
        chunk_size: int | None = None,
        warmup_step: int = 2,
        share_replicas: bool = True,
    ) -> None:
        _check_ranges(
            lr=lr >= 0,
            weight_decay=weight_decay >= 0,
            momentum=0 <= momentum < 1,
            betas=len(betas) == 2 and all(0 <= beta < 1 for beta in betas),
            eps=eps > 0,
            coefficients=len(coefficients) > 0,
            dtype=dtype in (None, torch.bfloat16, torch.float32, torch.float64),
            qk_clip=qk_clip is None or (qk_clip > 0 and qk_clip is not True),
            kernel=kernel in ("auto", *symmetric.BACKENDS),
            chunk_size=chunk_size is None or chunk_size >= 1,
            warmup_step=warmup_step >= 1,
        )
        self._clip = None
        if isinstance(params, nn.Module):
            self._clip = QKClip(params, qk_clip) if qk_clip else None
            params = _param_groups(params, roles.assign(params, _as_list(include), _as_list(exclude), split_fused))
        elif include or exclude or qk_clip:
            raise ValueError("include, exclude and qk_clip need the model itself in place of its parameters")
        self.clipped_heads = 0  # in the last step
        self._coefficients = coefficients if isinstance(coefficients, str) else [list(row) for row in coefficients]
        self._dtype = dtype
        self._gram = gram
        self._kernel = kernel
        self._chunk_size = chunk_size
        self._warmup_step = warmup_step
        self._share_replicas = share_replicas
        self._names: dict[Tensor, str] = {}
        # A copy of the roles in `state`, which Distributed Checkpoint overwrites in place.
        self._roles: dict[Tensor, str] = {}
        self._steppers: dict[DeviceMesh | torch.device, ShardedMuon] = {}
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(params, {**defaults, "betas": betas, "eps": eps, "muon": True})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and create its optimizer state at once.

        Distributed Checkpoint would otherwise create the state by taking a step, which AdamW would count.
        """
        group = dict(param_group)
        block_options = group.pop("blocks", {})
        blocks = MatrixBlocks(**{**block_options, "sizes": tuple(block_options.get("sizes", ()))})
        super().add_param_group(group)
        for index, weight in enumerate(group["params"]):
            name = group["param_names"][index] if "param_names" in group else f"parameter {len(self._names)}"
            if weight.dtype not in (torch.float32, torch.float64):
                raise ValueError(f"{name} is {weight.dtype}, in which small steps vanish; keep the weights in fp32")
            if name in self._names.values():
                raise ValueError(f"Two parameters are named {name}")
            self._names[weight] = name
            state = self.state[weight]
            if group["muon"]:
                blocks.check(name, weight.shape)
                stepper = self._stepper(weight)
                boxes = boxes_of(name, weight, stepper.group)
                stepper.matrices[name] = Matrix(name, tuple(weight.shape), blocks, boxes)
                state.update(momentum_buffer=torch.zeros_like(weight), role=f"muon, {blocks}, {self._coefficients}")
            else:
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight), role="adamw")
                state["step"] = new_step_counts(weight, 0, 1)[0]
            self._roles[weight] = state["role"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state. Refuse one that was saved with other roles, blocks or coefficients."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, (weight, role) in zip(keys, self._roles.items(), strict=False):
            saved = state_dict["state"].get(key, {}).get("role")
            if saved != role:
                raise ValueError(f"{self._names[weight]} was saved with ({saved}) and would go on with ({role})")
        super().load_state_dict(state_dict)
        for weight, role in self._roles.items():
            self.state[weight]["role"] = role  # torch's loading mistakes a string for a sequence of tensors

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, max_logits: Tensor | None = None) -> Any:
        """Update the weights. Every rank must call this, with gradients for the same weights.

        `max_logits` is each head's largest attention logit, [layers, heads], for QK-clip.
        """
        if max_logits is not None and not self._clip:
            raise ValueError("max_logits has no effect without qk_clip")
        with torch.enable_grad():
            loss = closure() if closure else None
        params_by_mesh: dict[DeviceMesh | torch.device, dict[str, LocalParam]] = defaultdict(dict)
        for group in self.param_groups:
            grads = {weight: _gradient(weight) for weight in group["params"] if weight.grad is not None}
            if not group["muon"]:
                self._adamw(group, grads)
                continue
            settings = float(group["lr"]), group["weight_decay"], group["momentum"], group["nesterov"]
            for weight, grad in grads.items():
                buffer = local(self.state[weight]["momentum_buffer"])
                params_by_mesh[_mesh_or_device(weight)][self._names[weight]] = LocalParam(
                    local(weight), grad, buffer, *settings
                )
        for mesh, shards in params_by_mesh.items():
            self._steppers[mesh].step(shards)
        self.clipped_heads = 0 if max_logits is None else self._apply_clip(max_logits)
        return loss

    def _stepper(self, weight: Tensor) -> ShardedMuon:
        """Return the stepper for a weight's device mesh or device, and build it on first use."""
        mesh = _mesh_or_device(weight)
        if mesh not in self._steppers:
            device = mesh if isinstance(mesh, torch.device) else device_of(mesh)
            group = None if isinstance(mesh, torch.device) else group_of(mesh)
            dtype = self._dtype or compute_dtype("auto", device)
            iteration = NewtonSchulz.of(self._coefficients, dtype, device, self._gram, self._kernel)
            self._steppers[mesh] = ShardedMuon(
                {}, iteration, device, group, self._chunk_size, self._warmup_step, self._share_replicas
            )
        return self._steppers[mesh]

    def _adamw(self, group: dict[str, Any], grads: dict[Tensor, Tensor]) -> None:
        for device in dict.fromkeys(grad.device for grad in grads.values()):
            weights = [weight for weight, grad in grads.items() if grad.device == device]
            states = [self.state[weight] for weight in weights]
            for state in states:  # a loaded step count is on the device that it was saved from
                state["step"] = state["step"].to(device if is_fused(weights[0]) else "cpu")
            state_lists = [[local(state[key]) for state in states] for key in ("exp_avg", "exp_avg_sq", "step")]
            settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            adamw_step([local(w) for w in weights], [grads[w] for w in weights], *state_lists, **settings)

    def _apply_clip(self, max_logits: Tensor) -> int:
        assert self._clip
        max_logits = max_logits.detach().float().nan_to_num(torch.inf, torch.inf, -torch.inf)
        # Reduce once over each mesh. The ranks of other pipeline stages have other layers, and are in none of them.
        for stepper in self._steppers.values():
            if stepper.group is not None:
                max_logits = max_logits.to(stepper.device)
                dist.all_reduce(max_logits, dist.ReduceOp.MAX, stepper.group)
        shards = {name: (local(weight), own_box(name, weight)) for weight, name in self._names.items()}
        return self._clip.apply(max_logits, shards, roundings={})


def _check_ranges(**conditions: bool) -> None:
    """Raise ValueError for the first argument whose condition is false."""
    if wrong := [name for name, holds in conditions.items() if not holds]:
        raise ValueError(f"Muon's {wrong[0]} is out of range")


def _as_list(patterns: Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _mesh_or_device(weight: Tensor) -> DeviceMesh | torch.device:
    return weight.device_mesh if isinstance(weight, DTensor) else weight.device


def _gradient(weight: Tensor) -> Tensor:
    """Return this rank's part of a weight's gradient, placed like the weight."""
    grad = weight.grad
    assert grad is not None
    if isinstance(weight, DTensor) and isinstance(grad, DTensor) and grad.placements != weight.placements:
        # Under sequence parallelism, a norm's gradient is Partial.
        grad = grad.redistribute(placements=weight.placements)
    return local(grad).to_dense().contiguous()


def _param_groups(model: nn.Module, assigned: dict[str, roles.Role]) -> list[dict[str, Any]]:
    """Return torch's parameter groups: one for each way to split a matrix, with and without weight decay."""
    groups: dict[tuple[MatrixBlocks | None, bool], dict[str, Any]] = {}
    for path, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        name = roles.plain_name(path)
        blocks = assigned[name].blocks
        decayed = decays(name, weight.ndim)
        options: dict[str, Any]
        if blocks:
            options = {"blocks": vars(blocks)}
        elif decayed:
            options = {"muon": False}
        else:
            options = {"muon": False, "weight_decay": 0.0}
        group = groups.setdefault((blocks, decayed), {"params": [], **options})
        group["params"].append((name, weight))
    return list(groups.values())
