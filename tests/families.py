"""Small checkpoints in each public family's layout, with what that family's own code computes.

diffusers runs the families that share its layers. The two that do not are spelled out here.
"""

import re
from typing import NamedTuple

import torch
from diffusers import VQModel
from torch import nn
from torch.nn import functional

DIM, CODES = 6, 64


class Original(NamedTuple):
    state: dict
    encoder: object  # pixels to latents
    decoder: object  # codes to pixels
    codebook: torch.Tensor
    low: int = -1  # of the pixel range
    score: str = "euclidean"

    @torch.no_grad()
    def encode(self, picture):
        """The tokens, and where their margin is clear."""
        pixels = torch.tensor(picture).permute(2, 0, 1)[None] / 255 * (1 - self.low) + self.low
        latents = self.encoder(pixels)[0].permute(1, 2, 0).double()
        codes = self.codebook.double()
        scores = latents @ codes.T if self.score == "dot" else -torch.cdist(latents, codes)
        best, indices = scores.topk(2)
        margin = best[..., 0] - best[..., 1]
        return indices[..., 0].numpy(), (margin > 0.01 * margin.median()).numpy()

    @torch.no_grad()
    def decode(self, grid):
        pixels = self.decoder(self.codebook[grid].permute(2, 0, 1)[None])[0].permute(1, 2, 0)
        return ((pixels - self.low) / (1 - self.low) * 255).round().clamp(0, 255).numpy()


def _randomised(module, seed):
    """Norms too, which start as the identity."""
    seeded = torch.Generator().manual_seed(seed)
    for name, values in module.named_parameters():
        noise = torch.randn(values.shape, generator=seeded)
        scale = values[0].numel() ** -0.5 if values.ndim > 1 else 0.2
        values.data = noise * scale + (values.ndim == 1 and name.endswith("weight"))
    return module.eval()


def vq_model(seed=0, *, attention=True, dim=DIM, **options):
    kind = "Attn" if attention else ""
    model = VQModel(
        block_out_channels=(32, 32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2 + (f"{kind}DownEncoderBlock2D",),
        up_block_types=(f"{kind}UpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 2,
        mid_block_add_attention=attention,
        latent_channels=dim,
        num_vq_embeddings=CODES,
        **options,
    )
    return _randomised(model, seed)


def of_diffusers(model, **changes):
    def decoder(codes):
        return model.decode(codes, force_not_quantize=True).sample

    codebook = model.quantize.embedding.weight.detach()
    found = Original(model.state_dict(), lambda x: model.encode(x).latents, decoder, codebook)
    return found._replace(**changes)


def _renamed(state, *pairs):
    found = {}
    for key, values in state.items():
        is_linear = ".to_" in key and values.ndim == 2
        for pattern, replacement in pairs:
            key = re.sub(pattern, replacement, key)
        found[key] = values[..., None, None] if is_linear else values
    return found


_SHARED = [
    ("samplers.0", "sample"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_", ""),
]


def _as_taming(state, level=lambda number: 2 - number):
    return _renamed(
        state,
        (r"mid_block.resnets.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        (r"up_blocks.(\d)", lambda found: f"up.{level(int(found[1]))}"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("attentions", "attn"),
        *_SHARED,
    )


def _as_llamagen(state):
    return _renamed(
        state,
        (r"mid_block.resnets.(\d)", lambda found: f"mid.{2 * int(found[1])}"),
        ("mid_block.attentions.0", "mid.1"),
        ("(up|down)_blocks", "conv_blocks"),
        ("resnets", "res"),
        ("attentions", "attn"),
        *_SHARED,
    )


def _under(prefix, state):
    return {"language_model.lm_head.weight": torch.ones(2, 2)} | {
        prefix + key: values for key, values in state.items()
    }


def _bits(order):
    return (torch.arange(CODES)[:, None] >> torch.tensor(order) & 1) * 2.0 - 1


def _conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def _norm(width, **options):
    return nn.GroupNorm(32, width, 1e-6, **options)


class _Block(nn.Module):
    def __init__(self, inputs, outputs, *, drops_input=False):
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), _conv(inputs, outputs, bias=False)
        self.norm2, self.conv2 = _norm(outputs), _conv(outputs, outputs, bias=False)
        self.drops_input, self.nin_shortcut = drops_input and inputs != outputs, nn.Identity()
        if inputs != outputs:
            self.nin_shortcut = _conv(outputs if drops_input else inputs, outputs, 1, bias=False)

    def forward(self, given):
        hidden = self.conv1(functional.silu(self.norm1(given)))
        hidden = self.conv2(functional.silu(self.norm2(hidden)))
        return hidden + self.nin_shortcut(hidden if self.drops_input else given)


class _Adaptive(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gn, self.gamma, self.beta = (
            _norm(width, affine=False),
            *(nn.Linear(DIM, width) for _ in range(2)),
        )

    def forward(self, features, codes):
        scale = self.gamma((codes.flatten(2).var(2) + 1e-6).sqrt())
        return (
            self.gn(features) * scale[..., None, None]
            + self.beta(codes.mean((2, 3)))[..., None, None]
        )


def _plain(seed, *, is_maskgit):
    """Two levels, of widths 32 and 64."""

    def level(inputs, outputs, **rest):
        block = nn.Sequential(_Block(inputs, outputs, drops_input=is_maskgit))
        return nn.ModuleDict({"block": block, **rest})

    def side(first, width, last, **rest):
        mid = {"mid" if is_maskgit else "mid_block": nn.Sequential(_Block(64, 64))}
        return nn.ModuleDict(
            {"conv_in": first, "norm_out": _norm(width), "conv_out": last} | mid | rest
        )

    halving = {} if is_maskgit else {"downsample": _conv(32, 32, stride=2)}
    doubling = {"upsample": nn.ModuleDict({"conv1": _conv(64, 256)})}
    doubling = {"upsample_conv": _conv(64, 64)} if is_maskgit else doubling
    adaptive = {} if is_maskgit else {"adaptive": nn.ModuleList([_Adaptive(64), _Adaptive(64)])}
    down = nn.ModuleList([level(32, 32, **halving), level(32, 64)])
    up = nn.ModuleList([level(64, 32), level(64, 64, **doubling)])
    encoder = side(_conv(3, 32, bias=False), 64, _conv(64, DIM, 1), down=down)
    decoder = side(_conv(DIM, 64), 32, _conv(32, 3), up=up, **adaptive)
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    if is_maskgit:
        model["quantize"] = nn.ModuleDict({"embedding": nn.Embedding(CODES, DIM)})
    _randomised(model, seed)
    mid = "mid" if is_maskgit else "mid_block"

    def encode(pixels):
        hidden = down[0].block(encoder.conv_in(pixels))
        hidden = functional.avg_pool2d(hidden, 2) if is_maskgit else down[0].downsample(hidden)
        hidden = encoder[mid](down[1].block(hidden))
        return encoder.conv_out(functional.silu(encoder.norm_out(hidden)))

    def decode(codes):
        hidden = decoder[mid](decoder.conv_in(codes))
        if is_maskgit:
            hidden = up[1].upsample_conv(
                functional.interpolate(up[1].block(hidden), scale_factor=2)
            )
        else:
            hidden = up[1].upsample.conv1(up[1].block(decoder.adaptive[1](hidden, codes)))
            hidden = hidden.unflatten(1, (2, 2, 64)).permute(0, 3, 4, 1, 5, 2)
            hidden = decoder.adaptive[0](hidden.flatten(4).flatten(2, 3), codes)
        return decoder.conv_out(functional.silu(decoder.norm_out(up[0].block(hidden))))

    if is_maskgit:
        return Original(model.state_dict(), encode, decode, model.quantize.embedding.weight, 0)
    return Original(model.state_dict(), encode, decode, _bits(range(DIM)))


def original(layout, seed=0):
    if layout in ("maskgit", "open-magvit2"):
        return _plain(seed, is_maskgit=layout == "maskgit")
    if layout == "amused":
        return of_diffusers(vq_model(seed, attention=False), low=0)
    if layout == "movq":
        return of_diffusers(vq_model(seed, norm_type="spatial"))
    plain = of_diffusers(vq_model(seed, dim=32 if layout in ("taming", "ibq") else DIM))
    unit = functional.normalize(plain.codebook, dim=1)
    match layout:
        case "llamagen" | "janus":
            state = _as_llamagen(plain.state)
            state = _under("gen_vision_model.", state) if layout == "janus" else state
            return plain._replace(state=state, codebook=unit, score="dot")
        case "janus in transformers":
            state = _under("model.vqmodel.", _as_taming(plain.state, lambda number: number))
            return plain._replace(
                state=state, decoder=lambda codes: plain.decoder(functional.normalize(codes, dim=1))
            )
        case "showo":
            moves = ("^quant_conv", "encoder.quant_conv"), ("^post_", "decoder.post_")
            state = _renamed(_as_taming(plain.state), *moves)
            del state["quantize.embedding.weight"]
            return plain._replace(state=state, codebook=_bits(range(DIM)[::-1]))
        case "taming" | "ldm" | "chameleon" | "ibq":
            score = "dot" if layout == "ibq" else "euclidean"
            return plain._replace(state=_as_taming(plain.state), score=score)
    return plain
