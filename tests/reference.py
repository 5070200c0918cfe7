"""A slow float64 forward pass with unquantized activations. It shares no model code with NexaMux."""

from contextlib import closing
from math import ceil, erf, floor, log, pi

import numpy as np

from nexamux.weights.file import ModelFile
from nexamux.weights.header import Array
from tests.model_files import dequantize

_WEIGHTS_AT_ONCE = 1 << 20  # few enough to stay in the cache


def logits(path, tokens):
    """(len(tokens), vocabulary): row i predicts the token after tokens[i]."""
    with closing(ModelFile(path)) as file:
        return _Model(file).forward(list(tokens))


def vector(path, tokens):
    """An embedding model's, before it is scaled to unit length."""
    with closing(ModelFile(path)) as file:
        model = _Model(file)
        rows = model.encode(list(tokens)) if model.is_encoder else model.decode(list(tokens))
        return {1: rows.mean(axis=0), 2: rows[0], 3: rows[-1]}[model.setting("pooling_type")]


def cosine(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return float(a @ b / np.sqrt((a @ a) * (b @ b)))


def mean_kl(reference_logits, logits):
    """KL(reference || other) in nats, averaged over the rows."""
    log_p, log_q = _log_softmax(reference_logits), _log_softmax(logits)
    return float((np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean())


def _log_softmax(x):
    x = np.asarray(x, np.float64)
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2  # in a form that can't overflow


def _silu(x):
    return x * _sigmoid(x)


def _gelu_tanh(x):
    return x * (1 + np.tanh(np.sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2


class _Model:
    def __init__(self, file):
        self.file = file
        self.arch = file.metadata["general.architecture"]
        self.is_encoder = self.arch in ("bert", "nomic-bert")
        self.is_gemma = self.arch in ("gemma3", "gemma4")
        self.activation = _gelu_tanh if self.is_gemma else _silu
        self.layers = self.setting("block_count") - self.setting("nextn_predict_layers", 0)
        self.keys_values = {}  # of the latest local layer, and of the latest global one
        assert not any("hadamard" in key for key in file.metadata), "Compare with its unrotated twin."

    def setting(self, key, default=None):
        value = self.file.metadata.get(f"{self.arch}.{key}", default)
        return self.file.numbers(f"{self.arch}.{key}") if isinstance(value, Array) else value

    def has(self, name):
        return f"{name}.weight" in self.file.tensors

    def forward(self, tokens):
        logits = self.linear("output" if self.has("output") else "token_embd", self.decode(tokens))
        cap = self.setting("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def look_up(self, table, tokens):
        return np.vstack([self.rows(f"{table}.weight", token, token + 1) for token in tokens])

    def encode(self, tokens):
        x = self.look_up("token_embd", tokens) + self.vector("token_types.weight")
        if self.arch == "bert":
            x = x + self.rows("position_embd.weight", 0, len(tokens))
        x = self.layer_norm("token_embd_norm", x)
        for layer in range(self.layers):
            x = self.layer_norm(f"blk.{layer}.attn_output_norm", x + self.attention(layer, x))
            x = self.layer_norm(f"blk.{layer}.layer_output_norm", x + self.feed_forward(f"blk.{layer}", x))
        return x

    def decode(self, tokens):
        x = self.look_up("token_embd", tokens)
        if self.is_gemma:
            return self.norm("output_norm", self.gemma_layers(x * np.sqrt(x.shape[1]), tokens))
        for layer in range(self.layers):
            block = f"blk.{layer}"
            h = self.norm(f"{block}.attn_norm", x)
            if self.has(f"{block}.ssm_out"):
                x = x + self.delta_net(block, h)
            elif self.has(f"{block}.shortconv.conv"):
                b, c, y = np.hsplit(self.linear(f"{block}.shortconv.in_proj", h), 3)
                x = x + self.linear(
                    f"{block}.shortconv.out_proj", c * self.convolve(f"{block}.shortconv.conv", b * y)
                )
            else:
                x = x + self.attention(layer, h)
            h = self.norm(f"{block}.{'post_attention' if 'qwen35' in self.arch else 'ffn'}_norm", x)
            if self.has(f"{block}.ffn_gate_inp"):
                x = x + self.experts(block, h, self.linear(f"{block}.ffn_gate_inp", h))
            else:
                x = x + self.feed_forward(block, h)
            if self.has(f"{block}.ffn_gate_shexp"):
                share = _sigmoid(self.linear(f"{block}.ffn_gate_inp_shexp", h))
                x = x + share * self.feed_forward(block, h, "_shexp")
        return self.norm("token_embd_norm" if self.arch == "lfm2" else "output_norm", x)

    def gemma_layers(self, x, tokens):
        root = np.sqrt(x.shape[1])
        if width := self.setting("embedding_length_per_layer_input"):
            projected = self.linear("per_layer_model_proj", x).reshape(len(x), -1, width) / root
            own = self.look_up("per_layer_token_embd", tokens).reshape(projected.shape) * np.sqrt(width)
            own = (own + self.norm("per_layer_proj_norm", projected)) / np.sqrt(2)
        for layer in range(self.layers):
            block = f"blk.{layer}"
            y = self.attention(layer, self.norm(f"{block}.attn_norm", x))
            x = x + self.norm(f"{block}.post_attention_norm", y)
            y = self.feed_forward(block, self.norm(f"{block}.ffn_norm", x))
            if self.has(f"{block}.ffn_gate_inp"):
                h = self.unit(x) * self.vector(f"{block}.ffn_gate_inp.scale") / root
                logits = h @ self.matrix(f"{block}.ffn_gate_inp").T
                routed = self.experts(block, self.norm(f"{block}.pre_ffw_norm_2", x), logits)
                y = self.norm(f"{block}.post_ffw_norm_1", y) + self.norm(f"{block}.post_ffw_norm_2", routed)
            x = x + self.norm(f"{block}.post_ffw_norm", y)
            if width:
                y = self.linear(
                    f"{block}.proj", _gelu_tanh(self.linear(f"{block}.inp_gate", x)) * own[:, layer]
                )
                x = x + self.norm(f"{block}.post_norm", y)
            if self.has(f"{block}.layer_output_scale"):
                x = x * self.vector(f"{block}.layer_output_scale.weight")
        return x

    def is_local(self, layer):
        if not self.setting("attention.sliding_window"):
            return False
        if self.arch == "gemma4":
            return bool(self.setting("attention.sliding_window_pattern")[layer])
        return self.arch != "gemma3" or layer % 6 < 5

    def attention(self, layer, x):
        block, count, local = f"blk.{layer}", len(x), self.is_local(layer)
        heads = self.setting("attention.head_count")
        size = self.file.tensors[f"{block}.attn_output.weight"].columns // heads
        if self.has(f"{block}.attn_qkv"):
            q, rest = np.hsplit(self.linear(f"{block}.attn_qkv", x), [heads * size])
            k, v = np.hsplit(rest, 2)
        else:
            names = "qkv" if self.has(f"{block}.attn_v") else "qkk"
            q, k, v = (self.linear(f"{block}.attn_{name}", x) for name in names)
        q, k, v = (part.reshape(count, -1, size) for part in (q, k, v))  # (tokens, heads, head size)
        q, gate = (q[:, ::2], _sigmoid(q[:, 1::2])) if "qwen35" in self.arch else (q, 1)
        if self.has(f"{block}.attn_q_norm"):
            q, k = self.norm(f"{block}.attn_q_norm", q), self.norm(f"{block}.attn_k_norm", k)
        if self.arch != "bert":
            q, k = self.rotate(q, local), self.rotate(k, local)
        if growth := self.setting("attention.temperature_scale"):
            periods = np.arange(count) // self.setting("rope.scaling.original_context_length")
            q = q * (1 + growth * np.log1p(periods))[:, None, None]
        if self.arch == "gemma4":
            if layer < self.layers - self.setting("attention.shared_kv_layers"):
                self.keys_values[local] = k, self.unit(v)
            k, v = self.keys_values[local]
        else:
            q = q / np.sqrt(x.shape[1] / heads if (self.arch, self.layers) == ("gemma3", 62) else size)
        k, v = (np.repeat(part, heads // part.shape[1], axis=1) for part in (k, v))
        age = np.subtract.outer(np.arange(count), np.arange(count))
        seen = self.is_encoder | (age >= 0) & (
            age < (self.setting("attention.sliding_window") if local else count)
        )
        weights = np.exp(_log_softmax(np.where(seen, q.transpose(1, 0, 2) @ k.transpose(1, 2, 0), -np.inf)))
        mixed = ((weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2) * gate).reshape(count, -1)
        if self.arch.startswith("bitnet"):
            mixed = self.norm(f"{block}.attn_sub_norm", mixed)
        return self.linear(f"{block}.attn_output", mixed)

    def convolve(self, name, x):
        taps = self.matrix(name).T
        padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
        return sum(tap * padded[start : start + len(x)] for start, tap in enumerate(taps))

    def delta_net(self, block, x):
        size, key_heads = self.setting("ssm.state_size"), self.setting("ssm.group_count")
        mixed = _silu(self.convolve(f"{block}.ssm_conv1d", self.linear(f"{block}.attn_qkv", x)))
        q, k, v = np.split(mixed.reshape(len(x), -1, size), [key_heads, 2 * key_heads], axis=1)
        q, k = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in (q, k))
        q, k = (np.tile(part, (1, v.shape[1] // key_heads, 1)) for part in (q, k))
        beta = _sigmoid(self.linear(f"{block}.ssm_beta", x))
        step = np.logaddexp(0, self.linear(f"{block}.ssm_alpha", x) + self.vector(f"{block}.ssm_dt.bias"))
        decay = np.exp(step * self.vector(f"{block}.ssm_a"))
        state, out = np.zeros((v.shape[1], size, size)), np.empty_like(v)
        for t in range(len(x)):
            state *= decay[t, :, None, None]
            surprise = v[t] - np.einsum("hvk,hk->hv", state, k[t])
            state += np.einsum("hv,hk->hvk", beta[t, :, None] * surprise, k[t])
            out[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(size)
        out = self.norm(f"{block}.ssm_norm", out).reshape(len(x), -1)
        return self.linear(f"{block}.ssm_out", out * _silu(self.linear(f"{block}.attn_gate", x)))

    def feed_forward(self, block, x, suffix=""):
        up = self.linear(f"{block}.ffn_up{suffix}", x)
        if self.arch == "bert":
            return self.linear(f"{block}.ffn_down", up * (1 + np.vectorize(erf)(up / np.sqrt(2))) / 2)
        gate, up = (
            np.hsplit(up, 2) if self.arch == "phi3" else (self.linear(f"{block}.ffn_gate{suffix}", x), up)
        )
        inner = (np.maximum(gate, 0) ** 2 if self.arch == "bitnet-b1.58" else self.activation(gate)) * up
        if self.arch.startswith("bitnet"):
            inner = self.norm(f"{block}.ffn_sub_norm", inner)
        return self.linear(f"{block}.ffn_down{suffix}", inner)

    def experts(self, block, x, logits):
        """Runs every expert, and gives no weight to those that were not chosen."""
        least = np.sort(logits)[:, [-self.setting("expert_used_count")]]
        shares = np.exp(_log_softmax(np.where(logits >= least, logits, -np.inf))).T
        if f"{block}.ffn_down_exps.scale" in self.file.tensors:
            shares = shares * self.vector(f"{block}.ffn_down_exps.scale")[:, None]

        def each(name, inputs):
            return inputs @ self.matrix(f"{block}.ffn_{name}_exps").swapaxes(1, 2)

        fused = self.has(f"{block}.ffn_gate_up_exps")
        gate, up = np.dsplit(each("gate_up", x), 2) if fused else (each("gate", x), each("up", x))
        return (each("down", self.activation(gate) * up) * shares[..., None]).sum(axis=0)

    def frequencies(self, head_size, local):
        """And the magnitude."""
        if local and self.is_gemma:
            return self.setting("rope.freq_base_swa", 1e4) ** (-np.arange(0, head_size, 2) / head_size), 1.0
        n, base = self.setting("rope.dimension_count", head_size), self.setting("rope.freq_base", 1e4)
        i = np.arange(n // 2)
        speeds, magnitude = base ** (-2 * i / n), self.setting("rope.scaling.attn_factor", 1.0)
        s, length = self.setting("rope.scaling.factor"), self.setting("rope.scaling.original_context_length")
        factors = (
            "rope_factors_long" if self.setting("context_length") > (length or 0) else "rope_factors_short"
        )
        for divisors in filter(self.has, ("rope_freqs", factors)):
            speeds = speeds / self.vector(f"{divisors}.weight")
        if self.setting("rope.scaling.type") == "linear":
            speeds = speeds / s
        if self.setting("rope.scaling.type") == "yarn":
            fast, slow = (n * log(length / (2 * pi * turns)) / (2 * log(base)) for turns in (32, 1))
            low, high = max(0, floor(fast)), min(n - 1, ceil(slow))
            ramp = np.clip((i - low) / (high - low), 0, 1)
            speeds = speeds * (1 - ramp + ramp / s)
            magnitude = 1.0 if self.setting("rope.scaling.yarn_log_multiplier") == 1 else 1 + 0.1 * log(s)
        return speeds, magnitude

    def rotate(self, heads, local):
        speeds, magnitude = self.frequencies(heads.shape[-1], local)
        angles, i = np.arange(len(heads))[:, None, None] * speeds, np.arange(len(speeds))
        cos, sin = np.cos(angles) * magnitude, np.sin(angles) * magnitude
        first, second = (2 * i, 2 * i + 1) if self.arch in ("llama", "mistral3") else (i, i + len(i))
        turned = heads.copy()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return turned

    def unit(self, x):
        return x / np.sqrt(
            (x * x).mean(axis=-1, keepdims=True) + self.setting("attention.layer_norm_rms_epsilon")
        )

    def norm(self, name, x):
        return self.unit(x) * self.vector(f"{name}.weight")

    def layer_norm(self, name, x):
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self.setting("attention.layer_norm_epsilon"))
        scaled = (x - x.mean(axis=-1, keepdims=True)) / spread
        return scaled * self.vector(f"{name}.weight") + self.vector(f"{name}.bias")

    def linear(self, name, x):
        matrix = self.file.tensors[f"{name}.weight"]
        step = max(1, _WEIGHTS_AT_ONCE // matrix.columns)
        starts = range(0, matrix.rows, step)
        y = np.hstack([x @ self.rows(matrix.name, at, min(at + step, matrix.rows)).T for at in starts])
        if f"{name}.scale" in self.file.tensors:
            y = y * self.vector(f"{name}.scale")
        if f"{name}.bias" in self.file.tensors:
            y = y + self.vector(f"{name}.bias")
        return y

    def matrix(self, name):
        tensor = self.file.tensors[f"{name}.weight"]
        return self.rows(tensor.name, 0, tensor.rows).reshape(tensor.shape)

    def vector(self, name):
        return self.rows(name, 0, 1)[0]

    def rows(self, name, start, stop):
        tensor = self.file.tensors[name]
        part = tensor.row_range(start, stop)
        data = self.file.read(part.offset, part.nbytes)
        if scale := tensor.trailing_scale():
            data += self.file.read(scale.offset, scale.nbytes)
        return dequantize(tensor.type, data, part.rows, part.columns)
