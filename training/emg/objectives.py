"""The losses that decoders are trained on. Each objective takes bin numbers (batch, window)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from cortexserve.errors import InputError
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.stream import Stream, drop
from training.emg.data import EmgData


@dataclass(frozen=True)
class Augmentation:
    """What a later day may do to the input. Each window draws its own.

    unit_dropout: the largest share of units lost. gain_noise, offset_noise: deviations of each unit's log
    gain and of its offset. bin_dropout: the share of single values lost.
    time_warp: the largest change of speed. clean_share: the windows whose values are left as they are.
    """

    unit_dropout: float = 0.1
    gain_noise: float = 0.15
    offset_noise: float = 0.05
    bin_dropout: float = 0.1
    time_warp: float = 0.15
    clean_share: float = 0.3

    def __post_init__(self) -> None:
        if max(self.unit_dropout, self.bin_dropout, self.time_warp) >= 1:
            raise InputError("unit_dropout, bin_dropout and time_warp must be under 1.")

    def __call__(self, inputs: Tensor) -> Tensor:
        per_unit = inputs[:, :1]
        lost = torch.rand_like(inputs[:, :1, :1]) * self.unit_dropout
        gain = (torch.rand_like(per_unit) >= lost) / (1 - lost)
        gain = gain * (torch.randn_like(per_unit) * self.gain_noise).exp()
        offset = torch.randn_like(per_unit) * self.offset_noise
        changed = drop(offset.addcmul(inputs, gain), self.bin_dropout)
        return inputs.where(torch.rand_like(lost) < self.clean_share, changed)


@dataclass(frozen=True)
class Pretraining:
    """The card's masking and the weights of its three losses."""

    spike_mask: float = 0.5
    emg_mask: float = 0.5
    spike_weight: float = 1.0
    emg_weight: float = 1.0
    contrastive_weight: float = 0.5
    temperature: float = 0.1


def squared_error(estimate: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Averaged over all values, known or not, so that the gradients of parts of a batch add up."""
    return ((estimate.float() - target).square() * known).mean()


def info_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Symmetric InfoNCE between the rows of two (batch, width) tensors, in float32."""
    with torch.autocast(queries.device.type, enabled=False):
        logits = functional.normalize(queries.float()) @ functional.normalize(keys.float()).T / temperature
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2


class StreamObjective(nn.Module):
    """EMG at every bin after the state has settled, and the next bin's spikes as a regulariser."""

    def __init__(self, network: Stream, data: EmgData, augment: Augmentation, spike_weight: float) -> None:
        super().__init__()
        self.network, self.data, self.augment, self.spike_weight = network, data, augment, spike_weight

    def forward(self, bins: Tensor) -> dict[str, Tensor]:
        inputs = self.data.inputs[bins]
        features, estimate = self.network(self.augment(inputs))
        settled = bins.shape[1] // 12
        scored = bins[:, settled:]
        emg = squared_error(estimate[:, settled:], self.data.emg[scored], self.data.known[scored])
        spikes = functional.mse_loss(self.network.spike_head(features[:, :-1]).float(), inputs[:, 1:])
        return {"loss": emg + self.spike_weight * spikes, "emg": emg, "spikes": spikes}


class CardObjective(nn.Module):
    """Masked reconstruction of spikes and EMG, and a contrast between the two."""

    def __init__(self, network: CortexFM, data: EmgData, settings: Pretraining) -> None:
        super().__init__()
        self.network, self.data, self.settings = network, data, settings

    def forward(self, bins: Tensor) -> dict[str, Tensor]:
        # The card's kernels. With dropout they are also faster than cuDNN's, which torch would pick.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            states = self.network(*self.masked(bins))
        return self.card_losses(bins, *states)

    def masked(self, bins: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs with whole tokens hidden. The model has no mask token, so hidden means zero."""
        inputs, emg = self.data.inputs[bins], self.data.emg[bins]
        shown_bins = torch.rand_like(inputs[..., :1]) >= self.settings.spike_mask
        return inputs * shown_bins, emg * (torch.rand_like(emg) >= self.settings.emg_mask)

    def card_losses(self, bins: Tensor, spike_states: Tensor, emg_states: Tensor) -> dict[str, Tensor]:
        network, data, settings = self.network, self.data, self.settings
        spikes = functional.poisson_nll_loss(
            network.spike_head(spike_states).float(), data.counts[bins].float()
        )
        emg = squared_error(network.emg_head(emg_states).squeeze(-1), data.emg[bins], data.known[bins])
        pooled = spike_states.mean(1), emg_states.mean((1, 2))
        contrastive = info_nce(
            network.projector(pooled[0]), network.projector(pooled[1]), settings.temperature
        )
        total = (
            settings.spike_weight * spikes
            + settings.emg_weight * emg
            + settings.contrastive_weight * contrastive
        )
        return {"loss": total, "spikes": spikes, "emg": emg, "contrastive": contrastive}


@dataclass(frozen=True)
class Decoding:
    """How the decode recipe shares its effort.

    card_share: the share of each batch trained as on the card, with `card_weight` on its loss.
    label_weight: the weight of the true EMG at the last bin, beside 1 for the teacher's at every bin.
    teacher_steps: at most this many, and half of the run's, train the teacher.
    """

    card_share: float = 0.25
    card_weight: float = 0.05
    label_weight: float = 0.1
    teacher_steps: int = 2500


class DecodeObjective(CardObjective):
    """Most windows are given as in service: all spikes and no EMG.

    Attention sees the future at every bin but the last, so true EMG at the others would teach a skill that
    decoding cannot use. A causal teacher's output is the same function of the past at every bin.
    """

    def __init__(
        self,
        network: CortexFM,
        data: EmgData,
        settings: Pretraining,
        decoding: Decoding,
        augment: Augmentation,
        teacher: Stream,
    ) -> None:
        super().__init__(network, data, settings)
        self.decoding, self.augment, self.teacher = decoding, augment, teacher.requires_grad_(False)

    def forward(self, bins: Tensor) -> dict[str, Tensor]:
        split = min(round(len(bins) * self.decoding.card_share), len(bins) - 1)
        as_card, as_served = bins[:split], bins[split:]
        masked_inputs, masked_emg = self.masked(as_card)
        inputs = self.augment(self.data.inputs[as_served])
        _, taught = self.teacher.eval()(inputs)
        spike_states, emg_states = self.network(
            torch.cat([masked_inputs, inputs]), torch.cat([masked_emg, masked_emg.new_zeros(taught.shape)])
        )
        estimate = self.network.emg_head(emg_states[split:]).squeeze(-1).float()
        last = as_served[:, -1]
        teacher = functional.mse_loss(estimate, taught.float())
        labels = squared_error(estimate[:, -1], self.data.emg[last], self.data.known[last])
        losses = {"teacher": teacher, "labels": labels}
        total = teacher + self.decoding.label_weight * labels
        if split:
            losses |= self.card_losses(as_card, spike_states[:split], emg_states[:split])
            total = total + self.decoding.card_weight * losses["loss"]
        return losses | {"loss": total}
