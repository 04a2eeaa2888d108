"""GPT-2 in flax.linen, with jaxact's attention, and a loader for its weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxact


class GPT2(nn.Module):
    """Returns the final hidden states. The logits would be `hidden @ params["wte"].T`."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 6
    dtype: jnp.dtype = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(1e-5, dtype=self.dtype, name=name)(x)

        words = self.param("wte", nn.initializers.normal(0.02), (self.vocabulary, self.width))
        places = self.param("wpe", nn.initializers.normal(0.02), (self.positions, self.width))
        x = words[tokens] + places[: tokens.shape[-1]]  # the residual stream stays float32
        mask = nn.make_causal_mask(tokens)
        for i in range(self.layers):
            attend = nn.MultiHeadAttention(
                self.heads, self.dtype, attention_fn=jaxact.flax_attention, name=f"{i}.attn"
            )
            x += attend(norm(f"{i}.ln_1", x), mask=mask)
            wide = nn.Dense(4 * self.width, dtype=self.dtype, name=f"{i}.mlp.c_fc")(
                norm(f"{i}.ln_2", x)
            )
            x += nn.Dense(self.width, dtype=self.dtype, name=f"{i}.mlp.c_proj")(nn.gelu(wide))
        return norm("ln_f", x)


def from_checkpoint(model: GPT2, tensors: dict[str, np.ndarray]) -> dict:
    """The model's parameters from the tensors of a Hugging Face GPT-2 checkpoint."""
    tensors = {
        name.removeprefix("transformer.").removeprefix("h."): t for name, t in tensors.items()
    }
    heads = (model.heads, model.width // model.heads)

    def layer(name: str, weight: str = "kernel") -> dict:
        return {weight: tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    params = {
        "wte": tensors["wte.weight"],
        "wpe": tensors["wpe.weight"],
        "ln_f": layer("ln_f", "scale"),
    }
    for i in range(model.layers):
        params |= {name: layer(name, "scale") for name in (f"{i}.ln_1", f"{i}.ln_2")}
        params |= {name: layer(name) for name in (f"{i}.mlp.c_fc", f"{i}.mlp.c_proj")}
        joined, out = layer(f"{i}.attn.c_attn"), layer(f"{i}.attn.c_proj")
        params[f"{i}.attn"] = {"out": out | {"kernel": out["kernel"].reshape(*heads, -1)}} | {
            role: {
                name: t.reshape(*t.shape[:-1], 3, *heads)[..., third, :, :]
                for name, t in joined.items()
            }
            for third, role in enumerate(("query", "key", "value"))
        }
    return jax.tree.map(jnp.asarray, params)
