"""Run by Paddle's own Python: `peer.py FOLDER` writes Paddle's answers for the jobs in FOLDER.

A job `name.job.npz` holds a model's `prefix` and its inputs; the answer is `name.answer.npz`.
With `peer.py FOLDER zoo`, it first saves models of Paddle's own there.
"""

import pathlib
import sys

import numpy as np
import paddle
from paddle.static import InputSpec


def save_zoo(folder):
    paddle.seed(0)
    images = [InputSpec([None, 3, None, None], "float32", "images")]
    tokens = InputSpec([None, None, 32], "float32", "tokens")
    mask = InputSpec([None, 1, None, None], "bool", "mask")
    layer = paddle.nn.TransformerEncoderLayer
    zoo = {
        "resnet": (paddle.vision.models.resnet18(num_classes=10), images),
        "mobilenet_v3": (paddle.vision.models.mobilenet_v3_small(num_classes=10), images),
        "transformer": (paddle.nn.TransformerEncoder(layer(32, 4, 64), 2), [tokens]),
        "masked_transformer": (
            paddle.nn.TransformerEncoder(
                layer(32, 4, 64, activation="gelu", normalize_before=True),
                1,
                paddle.nn.LayerNorm(32),
            ),
            [tokens, mask],
        ),
    }
    for name, (model, inputs) in zoo.items():
        model.eval()
        paddle.jit.save(model, str(folder / name), inputs)


def answer(prefix, inputs):
    """Through Paddle's plain kernels: no graph pass, and no oneDNN."""
    config = paddle.inference.Config()
    config.set_prog_file(f"{prefix}.pdmodel")
    config.set_params_file(f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = paddle.inference.create_predictor(config)
    for name, value in zip(predictor.get_input_names(), inputs, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    if sys.argv[2:] == ["zoo"]:
        save_zoo(folder)
    for path in sorted(folder.glob("*.job.npz")):
        job = dict(np.load(path))
        print(path.name, flush=True)
        prefix = str(job.pop("prefix"))
        np.savez(folder / path.name.replace(".job.", ".answer."), *answer(prefix, job.values()))
