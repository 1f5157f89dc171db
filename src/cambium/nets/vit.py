"""The one ViT forward, over timm's layers. With nothing inserted it equals timm's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cambium.errors import UnsuitableError
from cambium.nets import kernels
from cambium.nets.insertions import BlockInsertions, Insertions, Projection, Site
from cambium.nets.net import Net, Readout, in_depth_order

NO_INSERTIONS = Insertions()
UNTOUCHED = BlockInsertions()


class ViT(Net):
    """A plain ViT that takes insertions.

    Tokens are ordered [class, registers, prompts, patches]. The residual stream is float32.
    """

    def forward(
        self,
        x: Tensor,
        insertions: Insertions = NO_INSERTIONS,
        *,
        blocks: range | None = None,
        taps: Sequence[int] = (),
        patch_taps: Sequence[int] = (),
        readout: Readout = "pooled",
        plain: bool = False,
    ) -> Tensor:
        """Compute the features of a batch, with a method's prompts and adapters inserted.

        Args:
            x: Normalised images (B, 3, H, W), or the tokens (B, N, D) that enter `blocks`.
            insertions: What to insert for this call.
            blocks: The blocks to run. By default all run.
            taps: Earlier blocks, whose readouts come before the last one's, in order of depth.
            patch_taps: Earlier blocks, whose mean patches come before all the rest.
            readout: "pooled", "class", "patches", "prompts", "class+prompts" or "tokens".
            plain: Whether to keep to ordinary operators, for second derivatives and export.

        Returns:
            float32 (B, D), with another D for each tap, or (B, N, D) for "tokens".

        Example:
            ```python
            tokens = backbone.net(pixels, blocks=range(6), readout="tokens")
            features = backbone.net(tokens, blocks=range(6, backbone.depth), readout="class")
            ```
        """
        depth = len(self.model.blocks)
        blocks = range(depth) if blocks is None else blocks
        tapped = in_depth_order(taps, depth)
        pooled = in_depth_order(patch_taps, depth)
        strays = set(insertions.blocks).difference(range(depth))
        strays |= set(tapped).difference(blocks)
        strays |= set(pooled).difference(blocks[:-1])
        if strays:
            raise UnsuitableError(
                f"Blocks {sorted(strays)} are not among this ViT's {depth} blocks."
            )
        prompts = 0 if insertions.prompts is None else insertions.prompts.shape[1]
        features, patches = [], []
        # The patch projection stays in float32: it is 1% of the work and half the rounding error.
        tokens = self._embed(x, insertions) if x.ndim == 4 else x
        with kernels.autocast(x.device):
            for index in blocks:
                block = _Block(self.model.blocks[index], insertions.blocks.get(index), plain)
                read = self._tokens_read(readout, prompts) if index == blocks[-1] else None
                tokens = block(tokens, read)
                if index in tapped:
                    features.append(self._read(tokens, readout, prompts, insertions))
                if index in pooled:
                    patches.append(self._read(tokens, "patches", prompts, insertions))
            features.append(self._read(tokens, readout, prompts, insertions))
        return torch.cat(patches + features, -1).float()

    def with_map(self, pixels: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """Take as the map what the last block attends to: its own patches have no gradient."""
        last = len(self.model.blocks) - 1
        kept = []

        def keep(normalised: Tensor) -> Tensor:
            kept.append(normalised if normalised.requires_grad else normalised.requires_grad_())
            return normalised

        tokens = self(pixels, blocks=range(last), readout="tokens")
        inserted = Insertions(blocks={last: BlockInsertions(after={"norm1": keep})})
        features = self(tokens, inserted, blocks=range(last, last + 1), plain=True)
        return features, kept[0], lambda maps: maps[:, self.model.num_prefix_tokens :]

    def _embed(self, pixels: Tensor, insertions: Insertions) -> Tensor:
        patches = self.model.patch_embed(pixels)
        if insertions.after_patches:
            patches = insertions.after_patches(patches)
        tokens = self.model._pos_embed(patches)
        if insertions.prompts is not None:
            front = self.model.num_prefix_tokens
            prompts = insertions.prompts.expand(len(tokens), -1, -1)
            tokens = torch.cat([tokens[:, :front], prompts, tokens[:, front:]], 1)
        return self.model.norm_pre(tokens)

    def _tokens_read(self, readout: Readout, prompts: int) -> int | None:
        """Return how many leading tokens the readout needs, or None if it needs all."""
        by_class_token = self.model.global_pool == "token" and self.model.attn_pool is None
        if readout == "class" or (readout == "pooled" and by_class_token):
            return 1
        return self.model.num_prefix_tokens + prompts if "prompts" in readout else None

    def _read(self, x: Tensor, readout: Readout, prompts: int, insertions: Insertions) -> Tensor:
        if readout == "tokens":
            return x
        if "class" in readout and self.model.cls_token is None:
            raise UnsuitableError("This ViT has no class token to read.")
        if "prompts" in readout and not prompts:
            raise UnsuitableError(f"The readout {readout!r} needs inserted prompts.")
        x = self.model.norm(x[:, : self._tokens_read(readout, prompts)])
        if insertions.after_norm:
            x = insertions.after_norm(x)
        front = self.model.num_prefix_tokens
        match readout:
            case "pooled":
                x = self.model.pool(torch.cat([x[:, :front], x[:, front + prompts :]], 1))
            case "class":
                x = x[:, 0]
            case "patches":
                x = x[:, front + prompts :].mean(1)
            case "prompts":
                x = x[:, front:].mean(1)
            case "class+prompts":
                x = torch.cat([x[:, :1], x[:, front:]], 1).mean(1)
        return self.model.fc_norm(x)


class _Block:
    """One call of one of timm's blocks."""

    def __init__(self, layers: Any, inserted: BlockInsertions | None, plain: bool) -> None:
        self.layers = layers
        self.inserted = inserted or UNTOUCHED
        self.plain = plain

    def __call__(self, x: Tensor, read: int | None) -> Tensor:
        """Map (B, N, D) to (B, read, D): only the first `read` tokens get queries and an MLP."""
        layers, inserted = self.layers, self.inserted
        if inserted.block:
            return inserted.block(x)[:, :read]
        context = x
        if inserted.tokens is not None:
            context = torch.cat([x, inserted.tokens.expand(len(x), -1, -1)], 1)
        x = x[:, :read]
        x = x + layers.ls1(self._attend(self._after("norm1", layers.norm1(context)), x.shape[1]))
        y = x + layers.ls2(self._mlp(self._after("norm2", layers.norm2(x))))
        return y + inserted.adapter(x) if inserted.adapter else y

    def _attend(self, x: Tensor, queries: int) -> Tensor:
        attn = self.layers.attn
        qkv = self._project("qkv", attn.qkv, x).unflatten(2, (3, attn.num_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)  # each (B, heads, N, d)
        q, k = attn.q_norm(q[:, :, :queries]), attn.k_norm(k)
        if self.inserted.prefix:
            keys, values = (
                p.to(v.dtype).expand(len(x), -1, -1).unflatten(2, (attn.num_heads, -1))
                for p in self.inserted.prefix
            )
            k = torch.cat([keys.transpose(1, 2), k], 2)
            v = torch.cat([values.transpose(1, 2), v], 2)
        attend = kernels.plain_attention if self.plain else kernels.attention
        mixed = (self.inserted.attention or attend)(q, k, v).transpose(1, 2).flatten(2)
        return self._project("proj", attn.proj, attn.norm(mixed))

    def _mlp(self, x: Tensor) -> Tensor:
        mlp = self.layers.mlp
        changed = {*self.inserted.after, *self.inserted.beside}
        if type(mlp).__name__ != "Mlp":  # gated MLPs run as they are
            if changed & {"fc1", "fc2"}:
                raise UnsuitableError("This ViT's gated MLP takes no insertions at fc1 or fc2.")
            return mlp(x)
        if is_exact_gelu(mlp.act) and "fc1" not in changed and not self.plain:
            hidden = kernels.linear(x, mlp.fc1, gelu=True)
        else:
            hidden = mlp.act(self._project("fc1", mlp.fc1, x))
        return self._project("fc2", mlp.fc2, mlp.norm(hidden))

    def _project(self, site: Projection, layer: nn.Linear, x: Tensor) -> Tensor:
        y = F.linear(x, layer.weight, layer.bias) if self.plain else kernels.linear(x, layer)
        if update := self.inserted.beside.get(site):
            y = y + update(x)
        return self._after(site, y)

    def _after(self, site: Site, y: Tensor) -> Tensor:
        change = self.inserted.after.get(site)
        return change(y) if change else y


def is_exact_gelu(activation: nn.Module) -> bool:
    approximation = getattr(activation, "approximate", "none")
    return type(activation).__name__ == "GELU" and approximation == "none"
