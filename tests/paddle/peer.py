"""Run by Paddle's own Python: `peer.py FOLDER` writes Paddle's answers for the jobs in FOLDER.

A job `name.job.npz` holds a model's `prefix` and its inputs; the answer is `name.answer.npz`.
With `peer.py FOLDER zoo`, it first saves models of Paddle's own there. Paddle 3 saves those as
JSON, and translates each model that is named after `zoo`.
"""

import pathlib
import shutil
import sys

import numpy as np
import paddle
from paddle.static import InputSpec


class Assorted(paddle.nn.Layer):
    """The operators that the other models lack."""

    def __init__(self):
        super().__init__()
        self.up = paddle.nn.Conv2DTranspose(3, 3, 3, 2, groups=3)
        self.register_buffer("shift", paddle.rand([3, 1, 1]))

    def forward(self, x):
        F = paddle.nn.functional
        same = F.interpolate(self.up(x), paddle.shape(x)[2:], mode="bilinear") - self.shift
        flat = F.interpolate(x, [1, x.shape[2]], mode="bilinear")
        wide = F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True)
        parts = [
            paddle.add_n([same, x]).sum(1),
            F.relu6(flat).mean([1]).unsqueeze(0).squeeze(0),
            paddle.concat([F.silu(wide), wide.tanh() / (2 + F.sigmoid(wide))], 1)[:, -1],
            F.sigmoid(paddle.full([x.shape[0], 2], float("-inf")) + paddle.to_tensor([1.0, 2.0])),
            (3 * x).astype("int64").astype("float32") / 10,
        ]
        return paddle.concat([part.flatten() for part in parts])


def translate(prefix, folder):
    """Saves a model of Paddle 2 in the format of Paddle 3, under the name of its folder."""
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        old = paddle.static.deserialize_program(prefix.with_suffix(".pdmodel").read_bytes())
    new = folder / f"{prefix.parent.name}.json"
    program = paddle.pir.translate_to_pir(old.desc)
    paddle.base.core.serialize_pir_program(program, str(new), overwrite=True, trainable=True)
    shutil.copy(prefix.with_suffix(".pdiparams"), new.with_suffix(".pdiparams"))


def save_zoo(folder):
    paddle.seed(0)
    images = [InputSpec([None, 3, None, None], "float32", "images")]
    tokens = InputSpec([None, None, 32], "float32", "tokens")
    mask = InputSpec([None, 1, None, None], "bool", "mask")
    layer = paddle.nn.TransformerEncoderLayer
    zoo = {
        "assorted": (Assorted(), images),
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
    if paddle.framework.use_pir_api():
        paddle.enable_static()
        executor = paddle.static.Executor()
        program, names, outputs = paddle.static.load_inference_model(prefix, executor)
        return executor.run(program, dict(zip(names, inputs, strict=True)), outputs)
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
    if sys.argv[2:3] == ["zoo"]:
        save_zoo(folder)
    for prefix in sys.argv[3:]:
        translate(pathlib.Path(prefix), folder)
    for path in sorted(folder.glob("*.job.npz")):
        job = dict(np.load(path))
        print(path.name, flush=True)
        prefix = str(job.pop("prefix"))
        np.savez(folder / path.name.replace(".job.", ".answer."), *answer(prefix, job.values()))
