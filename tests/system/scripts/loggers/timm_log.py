"""Three epochs in timm's summary, with the header that its older versions repeat on a resume."""

import runpy
from importlib.util import find_spec
from pathlib import Path

# That module alone, since the package needs a build of torchvision that fits torch's.
summary = runpy.run_path(str(Path(find_spec("timm").origin).parent / "utils/summary.py"))
get_outdir, update_summary = summary["get_outdir"], summary["update_summary"]

folder = Path(get_outdir("logs", "20240501-090000-resnet18-224"))
(folder / "args.yaml").write_text("model: resnet18\n")
for epoch in range(3):
    train, held_out = {"loss": 1 / (epoch + 1)}, {"loss": 2.0, "top1": 10.0 * epoch}
    update_summary(epoch, train, held_out, folder / "summary.csv", 0.1, write_header=epoch != 1)
