import numpy as np

from benchmarks import make_model
from tests.reference import logits
from tests.weights.checkpoints import weights, write_checkpoint


def test_lift_computes_the_same_network_as_its_source(tmp_path, monkeypatch):
    tamed = {name: values.astype(np.float32) / 8 for name, values in weights().items() if values.ndim == 2}
    folder = write_checkpoint(tmp_path / "source", tamed)
    monkeypatch.setattr(make_model, "download_checkpoint", lambda *_, **__: folder)
    make_model.make_model("smol", "F32", tmp_path / "smol.gguf")
    make_model.make_model("lift", "Q2_0", tmp_path / "lift.gguf")
    source, lifted = (logits(tmp_path / name, range(20)) for name in ("smol.gguf", "lift.gguf"))
    # Four ternary digits leave each matrix a few percent off.
    assert (lifted - source).std() < 0.1 * source.std()
