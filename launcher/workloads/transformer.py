"""Trains a small transformer with data, fully sharded, tensor and pipeline parallelism.

One file that needs only JAX. The weights and the data depend on the sizes and not on the mesh,
so every mesh must reach the same loss at the same global batch.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

# tp is last, so that its ranks, which talk most, are neighbours.
AXES = ("pp", "dp", "fsdp", "tp")
BATCH = ("dp", "fsdp")
LEARNING_RATE = 0.3

# Layers are stacked on the first dimension. Heads and hidden units are split over tp.
SPECS = {
    "embed": P(None, "fsdp"),
    "position": P(None, "fsdp"),
    "qkv": P("pp", "fsdp", None, "tp", None),
    "attention_out": P("pp", "fsdp", "tp", None),
    "up": P("pp", "fsdp", "tp"),
    "down": P("pp", "fsdp", "tp"),
    "unembed": P(None, "fsdp"),
}
LAYER = ("qkv", "attention_out", "up", "down")

Weights = dict[str, Array]


def initial_weights(args: argparse.Namespace) -> dict[str, Any]:
    layers, width, heads = args.layers, args.width, args.heads
    shapes = {
        "embed": ((args.vocab, width), 1.0),
        "position": ((args.seq_len, width), 0.1),
        "qkv": ((layers, width, 3, heads, width // heads), width**-0.5),
        "attention_out": ((layers, width, heads, width // heads), (2 * layers * width) ** -0.5),
        "up": ((layers, width, 4 * width), width**-0.5),
        "down": ((layers, width, 4 * width), (8 * layers * width) ** -0.5),
        "unembed": ((args.vocab, width), width**-0.5),
    }
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) * np.float32(scale)
        for name, (shape, scale) in shapes.items()
    }


def token_batch(args: argparse.Namespace, step: int) -> Any:
    """Each row counts upwards in strides of 1 or 2 from a random start, which can be learnt."""
    random = np.random.default_rng(step)
    start = random.integers(args.vocab, size=(args.global_batch, 1))
    stride = random.integers(1, 3, size=(args.global_batch, 1))
    return ((start + stride * np.arange(args.seq_len + 1)) % args.vocab).astype(np.int32)


def normalise(x: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def gather(shard: Array, axis: int, dtype: Any) -> Array:
    """FSDP: a weight is whole only while it is used. Its gradient is scattered back."""
    whole: Array = lax.all_gather(shard.astype(dtype), "fsdp", axis=axis, tiled=True)
    return whole


def layer(x: Array, shards: Weights) -> tuple[Array, None]:
    """TP: each rank has some of the heads and hidden units, and the ranks add up their parts."""
    w = {name: gather(shard, 0, x.dtype) for name, shard in shards.items()}
    q, k, v = jnp.einsum("bsd,dthe->tbshe", normalise(x), w["qkv"])
    scores = jnp.einsum("bshe,bthe->bhst", q, k) * q.shape[-1] ** -0.5
    causal = np.tri(x.shape[1], dtype=bool)
    mixed = jnp.einsum("bhst,bthe->bshe", jax.nn.softmax(jnp.where(causal, scores, -1e4)), v)
    x += lax.psum(jnp.einsum("bshe,dhe->bsd", mixed, w["attention_out"]), "tp")
    hidden = jax.nn.gelu(normalise(x) @ w["up"])
    return x + lax.psum(hidden @ w["down"].T, "tp"), None


def pipeline(x: Array, shards: Weights, stages: int) -> Array:
    """PP, as in GPipe: microbatches enter the first stage, and each tick hands them on.

    Only the last stage's result means anything.
    """
    count = max(n for n in range(1, stages + 1) if len(x) % n == 0)
    microbatches = x.reshape(count, -1, *x.shape[1:])
    feed = jnp.concatenate([microbatches, *[microbatches[:1]] * (stages - 1)])
    ring = [(stage, (stage + 1) % stages) for stage in range(stages)]
    first = lax.axis_index("pp") == 0

    def tick(received: Array, fresh: Array) -> tuple[Array, Array]:
        result, _ = lax.scan(layer, jnp.where(first, fresh, received), shards)
        return lax.ppermute(result, "pp", ring), result

    # Zeros, made so that JAX knows that they differ from stage to stage, as a carry must.
    _, results = lax.scan(tick, jnp.where(first, 0, feed[0] * 0), feed)
    finished: Array = results[stages - 1 :].reshape(x.shape)
    return finished


def make_step(mesh: Mesh, dtype: Any) -> Any:
    stages = mesh.shape["pp"]

    def local_loss(shards: Weights, tokens: Array) -> Array:
        embed, position, unembed = (
            gather(shards[name], 1, dtype) for name in ("embed", "position", "unembed")
        )
        x = embed[tokens[:, :-1]] + position
        x = pipeline(x, {name: shards[name] for name in LAYER}, stages)
        log_odds = jax.nn.log_softmax((normalise(x) @ unembed.T).astype(jnp.float32))
        loss = -jnp.take_along_axis(log_odds, tokens[:, 1:, None], axis=-1).mean()
        loss = lax.psum(jnp.where(lax.axis_index("pp") == stages - 1, loss, 0), "pp")
        mean: Array = lax.pmean(loss, BATCH)  # DP
        return mean

    sharded_loss = jax.shard_map(local_loss, mesh=mesh, in_specs=(SPECS, P(BATCH)), out_specs=P())

    def step(weights: Weights, tokens: Array) -> tuple[Weights, Array]:
        loss, gradients = jax.value_and_grad(sharded_loss)(weights, tokens)
        return {name: weights[name] - LEARNING_RATE * gradients[name] for name in weights}, loss

    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, P())))


def make_mesh(args: argparse.Namespace) -> Mesh:
    shape = [getattr(args, axis) for axis in AXES]
    planned, devices = int(np.prod(shape)), jax.devices()
    if len(devices) != planned:
        sys.exit(f"error: the mesh needs {planned} devices, but JAX found {len(devices)}")
    if devices[0].platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        print("warning: JAX found no GPU. Falling back to CPU.", flush=True)
    return Mesh(np.array(devices).reshape(shape), AXES)


def train(args: argparse.Namespace) -> None:
    mesh = make_mesh(args)

    def place(array: Any, spec: P) -> Array:
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    def report(line: str, record: dict[str, float] | None = None) -> None:
        if jax.process_index() == 0:
            print(line, flush=True)
            if record:
                with (args.output / "metrics.jsonl").open("a") as file:
                    print(json.dumps(record), file=file)

    args.output.mkdir(parents=True, exist_ok=True)
    report(f"JAX {jax.__version__}: {dict(mesh.shape)} on {jax.devices()[0].device_kind}")
    weights = {name: place(array, SPECS[name]) for name, array in initial_weights(args).items()}
    tokens = place(token_batch(args, 0), P(BATCH))
    started = time.perf_counter()
    train_step = make_step(mesh, jnp.dtype(args.dtype)).lower(weights, tokens).compile()
    report(f"compiled in {time.perf_counter() - started:.3f} s")

    for step in range(1, args.steps + 1):
        tokens = jax.block_until_ready(place(token_batch(args, step), P(BATCH)))
        started = time.perf_counter()
        weights, loss = jax.block_until_ready(train_step(weights, tokens))
        seconds = time.perf_counter() - started
        record = {
            "loss": float(loss),
            "step_time": seconds,
            "tokens_per_second_per_device": args.global_batch * args.seq_len / mesh.size / seconds,
        }
        line = " ".join(f"{name} {value:.7g}" for name, value in record.items())
        report(f"step {step} {line}", {"step": step, "time": time.time(), **record})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    for name in (*AXES, "processes"):
        parser.add_argument(f"--{name}", type=int, default=1)
    for name in ("steps", "global-batch", "layers", "width", "heads", "seq-len", "vocab"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    if args.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # not TF32: meshes must agree
    if args.processes > 1:
        jax.distributed.initialize()
    train(args)


if __name__ == "__main__":
    main()
